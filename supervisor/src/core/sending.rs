//! Messages to a running agent. The sender is answered once the worker has confirmed one.

use subvisor_protocol::job::{MAX_UNREAD_MESSAGES, Order};
use subvisor_protocol::messages::{MAX_MESSAGE_BYTES, Reply};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{CallId, Code, Result, Status, TaskId};
use subvisor_worker::runner;

use super::task::Contact;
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
        let attempt =
            task.entry.attempt().filter(|held| held.contact != Contact::Uncleared).ok_or_else(waits)?;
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

    /// Tells the senders of the messages that a worker has `received`, and of those that it never will.
    pub(super) fn answer_senders(&mut self, id: TaskId, received: &[CallId], takes_no_more: bool) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let confirmed: Vec<_> = task.messages.extract_if(.., |(call, ..)| received.contains(call)).collect();
        let unread = if takes_no_more { std::mem::take(&mut task.messages) } else { Vec::new() };
        for (_, conn, _) in confirmed {
            self.reply(conn, Reply::Done);
        }
        for (_, conn, _) in unread {
            let message = format!("{id} reads no more messages; use `continue` once it has ended");
            self.refuse(conn, Code::InvalidInput.because(message));
        }
    }
}
