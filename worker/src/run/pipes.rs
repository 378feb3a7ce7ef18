//! Reading the program's output, and writing messages to its stdin.

use std::io::Read;

use subvisor_protocol::CallId;
use subvisor_protocol::job::MAX_UNREAD_MESSAGES;

use super::Run;
use crate::agent::Surroundings;
use crate::attempt::STDOUT;
use crate::os;
use crate::reporter::Urgency;

const FIRST_READ_BYTES: usize = 4 << 10;
pub(super) const BUSY_READ_BYTES: usize = 256 << 10;
/// More than a pipe holds. A writer outside the tree must not keep the last reading going.
const LAST_READ_BYTES: usize = 4 << 20;

impl Run {
    /// Reads once, and gives how many bytes that was.
    pub(super) fn read(&mut self, index: usize) -> usize {
        self.buffer.resize(self.buffer.len().max(FIRST_READ_BYTES), 0);
        let Ok(length @ 1..) = self.pipes[index].read(&mut self.buffer) else { return 0 };
        let bytes = &self.buffer[..length];
        self.relays[index].write(bytes);
        let Surroundings { output, reporter, .. } = &mut self.around;
        match self.agent.as_mut().filter(|agent| agent.speaks_in_lines()) {
            Some(agent) if index == STDOUT => agent.read(bytes, &mut self.around),
            // Chatter on stderr, such as notes of API retries, is no progress of an agent's.
            Some(_) => {
                output.err.write(bytes);
                reporter.mark(Urgency::Routine);
            }
            None => {
                [&mut output.out, &mut output.err][index].write(bytes);
                reporter.progress();
            }
        }
        if length == self.buffer.len() && length < BUSY_READ_BYTES {
            self.buffer.resize(4 * length, 0);
            if self.buffer.len() == BUSY_READ_BYTES {
                os::enlarge_pipe(&self.pipes[index], BUSY_READ_BYTES);
                self.relays[index].enlarge(BUSY_READ_BYTES);
            }
        }
        length
    }

    pub(super) fn drain(&mut self) {
        for index in 0..self.pipes.len() {
            let mut read = 0;
            while let length @ 1.. = self.read(index)
                && read < LAST_READ_BYTES
            {
                read += length;
            }
        }
    }

    /// Passes a message on, once however often it is sent.
    pub(super) fn tell(&mut self, call: CallId, text: &str) {
        if let Some(agent) = &mut self.agent
            && !self.around.reporter.state.messages_received.contains(&call)
        {
            agent.tell(text, &mut self.around);
            let received = &mut self.around.reporter.state.messages_received;
            if self.around.feed.is_open() {
                received.insert(0, call);
            }
            received.truncate(2 * MAX_UNREAD_MESSAGES);
        }
        self.around.reporter.mark(Urgency::Immediate);
    }
}
