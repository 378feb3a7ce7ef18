//! The MCP server: a thin user of the client, which knows what each host puts up with.

mod arguments;
mod calls;
pub mod host;
mod input;
pub mod lineage;
mod news;
mod receipts;
mod render;
mod roles;
mod tools;

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
    PaginatedRequestParams, ProgressNotificationParam, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use serde_json::{Map, Value};
use strum::{VariantArray, VariantNames};
use subvisor_protocol::messages::Hosting;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::text::{clip, quote, suggest_or_list};
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Client, Code, Error, Result, RunId, SessionName, label};

use arguments::Arguments;
use calls::Call;
use host::Host;
use news::News;
use receipts::{Acknowledging, Receipts};
use roles::Roles;
use tools::Tool;

const PROGRESS_EVERY: Duration = Duration::from_secs(2);
/// A host gives up on a server that is slow to start, so a supervisor that is must not hold it up.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// The most tasks that one sentence names.
const MOST_NAMED: usize = 16;

struct Server {
    client: Client,
    named: Option<SessionName>,
    /// From the environment. It is dropped for good if another host has it.
    inherited: Mutex<Option<SessionName>>,
    host: ProcessId,
    host_timeout: Option<Duration>,
    news: News,
    receipts: Receipts,
    /// Agents whose text so far the model has read, and not yet their answer.
    read_early: Mutex<HashSet<RunId>>,
}

/// Serves until stdin ends or the host dies.
pub async fn serve(
    client: Client,
    named: Option<SessionName>,
    inherited: Option<SessionName>,
    host_timeout: Option<Duration>,
) -> Result<()> {
    let host = lineage::host_of_server().or(ProcessId::of(subvisor_protocol::os::own_pid()));
    let host = host.ok_or_else(|| Code::Unsupported.because("subvisor needs /proc"))?;
    let server = Server {
        client,
        named,
        inherited: inherited.into(),
        host,
        host_timeout,
        news: News::default(),
        read_early: Mutex::default(),
        receipts: Receipts::default(),
    };
    // At once, as the session may have lost its last server. The first call reports a failure.
    let _ = tokio::time::timeout(START_PATIENCE, server.attach(&Map::new())).await;

    let (input, output) = rmcp::transport::io::stdio_pipes();
    let transport = Acknowledging {
        transport: AsyncRwTransport::new(tokio::io::empty(), output),
        inputs: input::read(input),
        receipts: server.receipts.clone(),
        refusing: None,
    };
    let serving = async {
        match server.serve(transport).await {
            Ok(running) => {
                running.waiting().await.map(drop).map_err(|error| Code::Unavailable.because(error))
            }
            Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
            Err(error) => {
                Err(Code::InvalidInput.because(format!("stdin holds no MCP conversation: {error}")))
            }
        }
    };
    tokio::select! {
        served = serving => served,
        () = host.exited() => Ok(()),
    }
}

impl Server {
    /// The session of a call with this `_meta`, opened with this process as its server.
    async fn attach(&self, meta: &Map<String, Value>) -> Result<(SessionName, Client)> {
        // A subagent of Codex has a thread of its own, but hooks name only the session around it.
        let thread = ["sessionId", "threadId"].iter().find_map(|name| meta.get(*name)?.as_str());
        let (session, client) = loop {
            let inherited = self.inherited.lock().ok().and_then(|name| name.clone());
            let (session, hosting) = match (&self.named, thread, inherited) {
                (Some(named), ..) => (named.clone(), Hosting::Whole),
                (None, Some(thread), _) => (thread.parse()?, Hosting::Thread),
                (None, None, Some(inherited)) => (inherited, Hosting::Inherited),
                (None, None, None) => (SessionName::of_host(self.host), Hosting::Whole),
            };
            let client = self.client.clone().in_session(Some(session.clone()));
            match client.serve(self.host, hosting).await {
                Err(error) if error.code == Code::Busy && hosting == Hosting::Inherited => {
                    drop(self.inherited.lock().map(|mut name| name.take()))
                }
                served => break served.map(|()| (session, client))?,
            }
        };
        let of_user = meta.get("x-codex-turn-metadata").filter(|turn| turn["thread_source"] != "subagent");
        if let Some(request) = of_user.and_then(|turn| turn["turn_id"].as_str()) {
            client.note_request(request.into()).await?;
        }
        Ok((session, client))
    }

    async fn answer(
        &self,
        tool: Tool,
        given: Map<String, Value>,
        request: &RequestContext<RoleServer>,
    ) -> Result<String> {
        let arguments = Arguments::check(tool, given)?;
        let (session, client) = self.attach(&request.meta).await?;
        let call = Call {
            client: client.clone(),
            arguments,
            host: host_of(request),
            host_timeout: self.host_timeout,
            request,
            read_early: &self.read_early,
        };
        let answer = call.answer(tool).await?;
        if request.ct.is_cancelled() {
            return Ok(answer.text);
        }
        let news = self.news.since_last(&client, &session, answer.started, &answer.told).await;
        answer.receipt.into_iter().for_each(|receipt| self.receipts.hold(request, receipt));
        Ok(answer.text + &news.unwrap_or_default())
    }
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("subvisor", env!("CARGO_PKG_VERSION")))
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        request: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let roles = Roles::load(self.client.home(), host_of(&request))
            .map_or_else(|error| error.message, |roles| roles.list());
        Ok(ListToolsResult::with_all_items(
            <Tool as VariantArray>::VARIANTS.iter().map(|tool| tool.describe(&roles)).collect(),
        ))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        request: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let tool = call.name.parse().map_err(|_| {
            let hint = suggest_or_list(&call.name, <Tool as VariantNames>::VARIANTS);
            ErrorData::invalid_params(format!("there is no tool {}; {hint}", quote(&call.name)), None)
        })?;
        let answered = tokio::select! {
            biased;
            answered = self.answer(tool, call.arguments.unwrap_or_default(), &request) => answered,
            never = report_progress(&request) => never,
        };
        Ok(match answered {
            Ok(text) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Err(error) => CallToolResult::error(vec![ContentBlock::text(explain(&error))]),
        }
        .into())
    }
}

fn host_of(request: &RequestContext<RoleServer>) -> &'static Host {
    Host::named(&request.client_info().map(|client| client.name).unwrap_or_default())
}

async fn report_progress<Never>(request: &RequestContext<RoleServer>) -> Never {
    let Some(token) = request.meta.get_progress_token() else { return std::future::pending().await };
    let began = Instant::now();
    loop {
        tokio::time::sleep(PROGRESS_EVERY).await;
        let waited = Duration::from_secs(began.elapsed().as_secs());
        let progress = ProgressNotificationParam::new(token.clone(), waited.as_secs_f64());
        let _ = request
            .peer
            .notify_progress(progress.with_message(format!("waiting for {}", show_duration(waited))))
            .await;
    }
}

fn explain(error: &Error) -> String {
    let code = serde_json::to_value(error.code).unwrap_or_default();
    let message =
        error.message.replace("`subvisor list --all`", "task_list").replace("use `send`", "use task_send");
    format!("{}: {}", code.as_str().unwrap_or_default(), clip(&label::escape(&message), 8000))
}

/// "t-k3f9q2, t-7hh2ma and 5 more".
pub fn name_some(names: impl ExactSizeIterator<Item = impl Display>) -> String {
    let more = names.len().saturating_sub(MOST_NAMED);
    let named = names.take(MOST_NAMED).map(|name| name.to_string()).collect::<Vec<_>>().join(", ");
    if more == 0 { named } else { format!("{named} and {more} more") }
}
