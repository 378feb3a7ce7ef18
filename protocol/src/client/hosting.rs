//! The calls of an MCP server and of a host's hook.

use std::time::Duration;

use super::{Client, unpack};
use crate::messages::{Control, Finish, Hosting, Reply, Standing};
use crate::os::ProcessId;
use crate::{Result, SessionName};

impl Client {
    /// Starts tasks as a model's tool calls, which its host lets last this long. They count toward
    /// `maxActiveAgents`, and need a session that was opened with [`Self::serve`].
    pub fn for_tool_calls(self, patience: Duration) -> Self {
        Self { tool_call: Some(patience), ..self }
    }

    /// Opens this client's session. It ends when `host` dies, or when this process and its other
    /// servers have been gone for `sessionGoneTimeoutMs`.
    pub async fn serve(&self, host: ProcessId, hosting: Hosting) -> Result<()> {
        self.control(Control::Serve { host, hosting }).await.map(drop)
    }

    /// Tells the host's name for the request that the turn answers.
    pub async fn note_request(&self, id: String) -> Result<()> {
        self.control(Control::NoteRequest(id)).await.map(drop)
    }

    /// Ends the turn, unless `id` names the request that it answers.
    pub async fn begin_request(&self, id: Option<String>) -> Result<()> {
        self.control(Control::BeginRequest(id)).await.map(drop)
    }

    /// The first of these that is open: `thread`, the session of one of `hosts`, this client's own.
    pub async fn find_session(
        &self,
        thread: Option<SessionName>,
        hosts: Vec<ProcessId>,
    ) -> Result<Option<SessionName>> {
        let reply = self.control(Control::FindSession { thread, hosts }).await?;
        Ok(if let Reply::Session(name) = reply { Some(name) } else { None })
    }

    pub async fn standing(&self) -> Result<Standing> {
        unpack!(self.control(Control::Standing).await?, Reply::Standing(standing) => standing)
    }

    /// Ends the turn, unless its parent has yet to join. It waits up to `timeout` for a result to join.
    pub async fn finish_turn(&self, timeout: Duration) -> Result<Finish> {
        match self.control(Control::FinishTurn { timeout }).await? {
            Reply::TurnEnded(end) => Ok(Finish::Ended(end)),
            reply => unpack!(reply, Reply::Standing(standing) => Finish::MustJoin(standing)),
        }
    }
}
