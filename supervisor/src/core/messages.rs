//! Messages to a running agent. The sender is answered once the worker has confirmed one.

use subvisor_protocol::job::{MAX_UNREAD_MESSAGES, Order};
use subvisor_protocol::messages::MAX_MESSAGE_BYTES;
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Code, Result, Status, TaskId};
use subvisor_worker::runner;

use super::{Caller, Core, Row};

impl Core {
    pub(super) fn send(&mut self, caller: &Caller, id: TaskId, text: String, rows: &[Row]) -> Result<()> {
        let entry = self.tasks.get(&id).map(|task| &task.entry).or(rows.first().map(|row| &row.entry));
        if !entry
            .and_then(|entry| entry.candidate())
            .is_some_and(|agent| runner::definition(agent.runner).takes_messages)
        {
            return Err(
                Code::Unsupported.because(format!("{id} takes no messages; only some runners' agents do"))
            );
        }
        if text.len() > MAX_MESSAGE_BYTES {
            let max = show_size(MAX_MESSAGE_BYTES as u64);
            return Err(
                Code::TooLarge.because(format!("a message holds at most {max}; name a file in it instead"))
            );
        }
        let task = self
            .tasks
            .get_mut(&id)
            .filter(|task| task.entry.record.status <= Status::Running && task.end.is_none());
        let ended = || {
            Code::InvalidInput.because(format!("{id} is no longer running; use `continue` once it has ended"))
        };
        let task = task.ok_or_else(ended)?;
        let waits = || Code::Busy.because(format!("{id} has not started; use `wait --until running` first"));
        let attempt = task
            .entry
            .attempt()
            .filter(|held| held.contact != super::task::Contact::Uncleared)
            .ok_or_else(waits)?;
        if attempt.concluded {
            return Err(ended());
        }
        if attempt.messages_waiting + task.messages.len() >= MAX_UNREAD_MESSAGES {
            return Err(Code::Busy
                .because(format!("{id} has {MAX_UNREAD_MESSAGES} messages unread; try again later")));
        }
        let worker = attempt.worker;
        task.messages.push((caller.call, caller.conn, text.clone()));
        self.order(worker, Order::Message(caller.call, text));
        Ok(())
    }
}
