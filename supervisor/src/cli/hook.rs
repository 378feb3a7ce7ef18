//! `hook`: what Claude Code, Codex and Gemini CLI run where a turn begins and ends.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use subvisor_protocol::messages::{Finish, Standing};
use subvisor_protocol::units::parse_duration;
use subvisor_protocol::{Client, Code, Result};
use subvisor_worker::runner::mend_json;

use super::{Context, Outcome, options, print};
use crate::mcp::{host, lineage, name_some};

/// The least that a host allows a hook by default.
const HOST_TIMEOUT: Duration = Duration::from_secs(60);
/// For what needs no waiting. The user's next request is held up meanwhile.
const PATIENCE: Duration = Duration::from_secs(5);
/// Gemini CLI hands the reason back as a new request, which this tells apart.
const CALL_TO_JOIN: &str = "subvisor: your subagents' results must be read before you answer.";

#[derive(clap::Args)]
#[command(after_help = "`subvisor setup` has a host run this. It always exits with 0.

Example:
  echo '{\"hook_event_name\": \"Stop\"}' | subvisor hook --session review")]
pub struct Args {
    /// How long the host lets the hook run [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    host_timeout: Option<Duration>,
}

#[derive(Deserialize)]
struct Event {
    hook_event_name: String,
    session_id: Option<String>,
    /// Claude Code's and Codex's names for a request. A message in the middle of a turn keeps them.
    prompt_id: Option<String>,
    turn_id: Option<String>,
    prompt: Option<String>,
    source: Option<String>,
    /// Set for one of the host's own subagents.
    agent_id: Option<String>,
}

enum Moment {
    FinalAnswer,
    UserSpoke(Option<String>),
    /// The turn goes on under this name.
    Renamed(String),
}

impl Event {
    fn moment(self) -> Option<Moment> {
        let (request, prompt) = (self.prompt_id.or(self.turn_id), self.prompt.unwrap_or_default());
        match self.hook_event_name.as_str() {
            _ if self.agent_id.is_some() => None,
            "Stop" | "AfterAgent" => Some(Moment::FinalAnswer),
            "BeforeAgent" if prompt.contains(CALL_TO_JOIN) => None,
            // Claude Code wakes itself when one of its own background jobs ends.
            "UserPromptSubmit" if prompt.starts_with("<task-notification>") => request.map(Moment::Renamed),
            "UserPromptSubmit" | "BeforeAgent" => Some(Moment::UserSpoke(request)),
            "SessionStart" if self.source.as_deref() != Some("clear") => None,
            "SessionStart" | "SessionEnd" | "Interrupt" | "StopFailure" => Some(Moment::UserSpoke(None)),
            // Claude Code can begin a request with no event of its own.
            "PreToolUse" => request.map(|request| Moment::UserSpoke(Some(request))),
            _ => None,
        }
    }
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        // A turn must be joined whatever characters its prompt or its answer holds.
        let bytes = options::read("-".as_ref())?;
        let text = String::from_utf8_lossy(&bytes);
        let event: Event =
            serde_json::from_str(&mend_json(text.trim_start_matches('\u{feff}'))).map_err(|error| {
                Code::InvalidInput.because(format!(
                    "stdin holds no hook event ({error}); `subvisor setup` has a host send them"
                ))
            })?;
        let thread = event.session_id.as_ref().and_then(|id| id.parse().ok());
        let Some(moment) = event.moment() else { return Ok(0) };
        let found = match context.named_session() {
            Some(_) => context.client.find_session(None, Vec::new()),
            None => context.client.find_session(thread, lineage::hosts_of_hook()),
        };
        let Some(session) = within(PATIENCE, found).await? else { return Ok(0) };
        let client = context.client.clone().in_session(Some(session));
        match moment {
            Moment::FinalAnswer => finish(&client, self.host_timeout.unwrap_or(HOST_TIMEOUT)).await,
            Moment::UserSpoke(request) => {
                Ok(within(PATIENCE, client.begin_request(request)).await.map(|()| 0)?)
            }
            Moment::Renamed(request) => {
                Ok(within(PATIENCE, client.note_request(request)).await.map(|()| 0)?)
            }
        }
    }
}

async fn finish(client: &Client, allowed: Duration) -> Outcome {
    let wait = host::short_of(allowed);
    let finished = match within(wait + (allowed - wait) / 2, client.finish_turn(wait)).await {
        // A new supervisor started the wait afresh.
        Err(_) => within((allowed - wait) / 4, client.finish_turn(Duration::ZERO)).await?,
        Ok(finished) => finished,
    };
    if let Finish::MustJoin(standing) = finished {
        print::json(&json!({"decision": "block", "reason": reason(&standing)}))?;
    }
    Ok(0)
}

/// Hosts give this to the model as the user's words, so it holds ids and no task's text.
fn reason(Standing { ready, awaited, .. }: &Standing) -> String {
    let list = |what, runs: &[subvisor_protocol::RunId]| match runs {
        [] => String::new(),
        _ => format!(" {what}: {}.", name_some(runs.iter().map(|run| run.task))),
    };
    format!(
        "{CALL_TO_JOIN}{}{} Call subvisor's task_join tool now, or task_stop for one that you no longer need.",
        list("Ended", ready),
        list("Still running", awaited)
    )
}

async fn within<T>(patience: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    let silent = |_| {
        Code::Unavailable.because("the supervisor does not answer, and may be stopped; see `subvisor status`")
    };
    tokio::time::timeout(patience, call).await.map_err(silent)?
}
