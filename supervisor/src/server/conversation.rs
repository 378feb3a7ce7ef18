//! One client's connection: a call, its reply, and the next.

use std::os::fd::OwnedFd;
use std::time::Duration;

use subvisor_protocol::messages::{Call, Reply, Request};
use subvisor_protocol::wire::{Broken, Wire};
use subvisor_protocol::{Code, Result, SessionName, codec};
use subvisor_worker::crash_point;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::{Peer, faults, processes, reads, submit, survey};
use crate::core::{Answer, Ask, Caller, ConnId, Input};
use crate::driver::{Departure, Handle};
use crate::life;

/// A frame that has begun must be whole by then.
const FRAME_PATIENCE: Duration = Duration::from_secs(30);
/// A frame up to this size is never turned away for what other clients are sending.
const FREE_BYTES: usize = 64 << 10;

pub struct Conversation {
    pub conn: ConnId,
    pub peer: Peer,
    pub handle: Handle,
}

impl Drop for Conversation {
    fn drop(&mut self) {
        self.handle.input(Input::HungUp(self.conn));
    }
}

impl Conversation {
    pub async fn hold(self, mut wire: Wire, receiving: &Semaphore) -> Result<(), Broken> {
        loop {
            let (call, frame_bytes, room) = match next_call(&mut wire, receiving).await {
                Err(Broken::Protocol(error)) => {
                    let _ = wire.send(&Reply::Refused(error.clone()), &[]).await;
                    return Err(error.into());
                }
                received => received?,
            };
            let (caller, streams) = (self.identify(&call), std::mem::take(&mut wire.fds));
            let reply = match call.request {
                // Seen through even if the client leaves, so that its spool file is accounted for.
                Request::Submit(submission) => {
                    submit::submit(&self.handle, caller, *submission, frame_bytes, streams).await
                }
                Request::Restart(path) => match life::check_successor(&caller, &path).await {
                    Ok(path) => {
                        self.handle.depart(Departure::Restart(path, wire.into()));
                        return Ok(());
                    }
                    Err(error) => Err(error),
                },
                request => tokio::select! {
                    biased;
                    reply = self.serve(caller, request, streams) => reply,
                    // A client that waits says nothing, so this is its leaving.
                    _ = wire.fill() => return Ok(()),
                },
            };
            drop(room);
            let reply = reply.unwrap_or_else(Reply::Refused);
            let frame = codec::encode(&reply).or_else(|error| codec::encode(&Reply::Refused(error)))?;
            let is_result = matches!(reply, Reply::Tasks(_) | Reply::Joined { .. });
            let is_acceptance = matches!(reply, Reply::Accepted(_) | Reply::Warned(..));
            drop(reply);
            crash_point!("before-sending-acceptance" if is_acceptance);
            crash_point!("before-sending-result" if is_result);
            wire.send_bytes(&frame, &[]).await?;
            crash_point!("after-sending-acceptance" if is_acceptance);
            crash_point!("after-sending-result" if is_result);
        }
    }

    fn identify(&self, call: &Call) -> Caller {
        let Peer { process, inside } = self.peer;
        Caller {
            conn: self.conn,
            call: call.id,
            resent: call.resent,
            process,
            session: inside.map(SessionName::of_task).or(call.session.clone()),
            inside,
        }
    }

    async fn serve(&self, caller: Caller, request: Request, streams: Vec<OwnedFd>) -> Result<Reply> {
        let handle = &self.handle;
        match request {
            Request::Control(control) => match handle.ask(caller, Ask::Control(control, streams)).await {
                Answer::Reply(reply) => Ok(reply),
                Answer::SpoolFirst(_) => unreachable!("only a submission is spooled"),
            },
            Request::Resolve(prefix) => reads::resolve(handle, caller, prefix).await,
            Request::List { filter, after } => reads::list(handle, caller, filter, after).await,
            Request::Show(target) => reads::show(handle, &caller, target).await,
            Request::Output(query) => reads::output(handle, caller, query).await,
            Request::Events { task, after, follow } => {
                reads::events(handle, caller, task, after, follow).await
            }
            Request::Survey { after } => survey::survey(handle, caller, after).await,
            Request::Sample(tasks) => processes::sample(handle, caller, tasks).await,
            Request::Inject { task, fault } => faults::inject(handle, &caller, task, fault).await,
            Request::CheckRoom(size) => {
                submit::check_room(handle, caller.own_session(), size).await.map(|()| Reply::Done)
            }
            Request::Submit(_) | Request::Restart(_) => unreachable!("these outlast their connection"),
        }
    }
}

/// Also gives the call's size, and its share of `receiving`. That is charged as bytes arrive, so a
/// client that declares much and sends little holds nothing.
async fn next_call<'a>(
    wire: &mut Wire,
    receiving: &'a Semaphore,
) -> Result<(Call, usize, Vec<SemaphorePermit<'a>>), Broken> {
    let (mut room, mut charged, mut deadline) = (Vec::new(), FREE_BYTES, None);
    loop {
        let buffered = wire.decoder.buffered();
        if let Some(call) = wire.decoder.message()? {
            return Ok((call, buffered - wire.decoder.buffered(), room));
        }
        match buffered {
            0 => wire.fill().await?,
            _ => timeout_at(*deadline.get_or_insert(Instant::now() + FRAME_PATIENCE), wire.fill())
                .await
                .map_err(|_| Broken::Closed)??,
        }
        if let Some(more @ 1..) = wire.decoder.buffered().checked_sub(charged) {
            let more = more.max(FREE_BYTES);
            let busy = |_| Code::Busy.because("too many large requests are arriving at once; try again");
            room.push(receiving.try_acquire_many(more as u32).map_err(busy)?);
            charged += more;
        }
    }
}
