//! `inject`: real harm to a task, of which the core is told nothing, so that it must notice.

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use subvisor_protocol::messages::{Fault, Reply};
use subvisor_protocol::{Code, Result, TaskId};

use super::reads::find;
use crate::core::Caller;
use crate::driver::Handle;

pub async fn inject(handle: &Handle, caller: &Caller, task: TaskId, fault: Fault) -> Result<Reply> {
    let glance = find(handle, caller, task.into()).await?;
    let not_running = || {
        Code::InvalidInput
            .because(format!("{task} is not running; inject after `subvisor wait --until running {task}`"))
    };
    let (worker, program) = glance.worker.zip(glance.program).ok_or_else(not_running)?;
    tracing::info!(%task, %fault, "injecting a fault");
    let hit = match fault {
        Fault::Kill => program.signal(&[SIGKILL]),
        Fault::KillWorker => worker.process.signal(&[SIGKILL]),
        Fault::Freeze => program.signal(&[SIGSTOP]),
        Fault::FreezeWorker => worker.process.signal(&[SIGSTOP]),
        Fault::Thaw => program.signal(&[SIGCONT]) | worker.process.signal(&[SIGCONT]),
        Fault::Disconnect => {
            handle.disconnect(worker);
            true
        }
    };
    hit.then_some(Reply::Done).ok_or_else(not_running)
}
