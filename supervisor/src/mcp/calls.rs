//! What each tool does.

use std::collections::HashSet;
use std::fmt::Write;
use std::sync::Mutex;
use std::time::Duration;

use rmcp::RoleServer;
use rmcp::service::RequestContext;
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Filter, OutputQuery, Page, Until};
use subvisor_protocol::units::{Countdown, show_duration};
use subvisor_protocol::{
    Client, Code, Kind, Permissions, Result, RunId, Scope, TaskId, TaskSpec, Watch, Work,
};
use subvisor_worker::os::find_program;

use super::arguments::Arguments;
use super::host::{Host, LONGEST_WAIT, Room};
use super::receipts::Receipt;
use super::roles::Roles;
use super::tools::Tool;
use super::{name_some, render};

/// Kept free in each reply for the lines that follow its results.
const CLOSING_BYTES: usize = 1500;

pub struct Call<'a> {
    pub client: Client,
    pub arguments: Arguments,
    pub host: &'static Host,
    /// How long the host is set to let a call last.
    pub host_timeout: Option<Duration>,
    pub request: &'a RequestContext<RoleServer>,
    pub read_early: &'a Mutex<HashSet<RunId>>,
}

#[derive(Default)]
pub struct Answer {
    pub text: String,
    /// A run that the text leaves unfinished.
    pub started: Option<RunId>,
    /// Runs whose ends the text gives.
    pub told: Vec<RunId>,
    pub receipt: Option<Receipt>,
}

impl Answer {
    fn noting(mut self, warnings: &[String]) -> Self {
        self.text.extend(warnings.iter().take(4).flat_map(|warning| ["\n", warning]));
        self
    }
}

impl From<String> for Answer {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl Call<'_> {
    pub async fn answer(mut self, tool: Tool) -> Result<Answer> {
        let request = self.request;
        let work = async {
            match tool {
                Tool::Agent => self.agent().await,
                Tool::TaskCreate => self.create().await,
                Tool::TaskList => self.list().await,
                Tool::TaskOutput => self.output().await,
                Tool::TaskWait => self.wait().await,
                Tool::TaskJoin => self.join().await,
                Tool::TaskSend => self.send().await,
                Tool::TaskStop => self.stop().await,
            }
        };
        match tool {
            // Given up half way, a start would leave a task that nobody stops.
            Tool::Agent => work.await,
            _ => request.ct.run_until_cancelled(work).await.unwrap_or_else(|| Ok(Answer::default())),
        }
    }

    fn room(&self) -> Room {
        self.host.room.less(CLOSING_BYTES)
    }

    fn patience(&self, asked: Option<Duration>) -> Duration {
        self.host.patience(self.host_timeout, self.request.meta.get_progress_token().is_some(), asked)
    }

    fn wait_allowed(&self) -> Duration {
        self.patience(self.arguments.millis("timeoutMs")).min(LONGEST_WAIT)
    }

    async fn task(&mut self, name: &str) -> Result<Option<TaskId>> {
        let Some(typed) = self.arguments.text(name) else { return Ok(None) };
        self.client.resolve(&typed).await.map(Some)
    }

    async fn named_task(&mut self) -> Result<TaskId> {
        self.client.resolve(&self.arguments.given("taskId")).await
    }

    async fn agent(&mut self) -> Result<Answer> {
        let (prompt, role) = (self.arguments.given("prompt"), self.arguments.text("subagent_type"));
        let work = match self.task("task_id").await? {
            Some(task) => Work::Continue { task, prompt },
            None => {
                Work::Agent { role: Some(Roles::load(self.client.home(), self.host)?.choose(role)?), prompt }
            }
        };
        let arguments = &mut self.arguments;
        let spec = TaskSpec {
            description: arguments.text("description"),
            cwd: arguments.text("cwd").map(Into::into),
            permissions: arguments.flag("read_only").then_some(Permissions::ReadOnly),
            scope: arguments.choice("scope"),
            worktree: arguments.flag("worktree"),
            limits: arguments
                .count("timeout_ms")
                .map(|millis| (Key::Timeout, Some(millis)))
                .into_iter()
                .collect(),
            ..work.into()
        };
        let patience = self.patience(None);
        let client = self.client.clone().for_tool_calls(patience);
        if self.arguments.flag("run_in_background") {
            let (run, warnings) = client.start_with_warnings(spec).await?;
            let next = match client.show(run).await?.task.record.scope {
                Scope::Turn => "Go on with other work, and call task_join before your final answer.",
                Scope::Session => "It outlives this turn, and task_wait gives its result.",
            };
            return Ok(started(run, next).noting(&warnings));
        }
        let watch = client.attend(spec, Vec::new()).await?;
        let (id, warnings) = (watch.accepted()[0].run.task, watch.warnings().to_vec());
        let then = "It goes on in the background: call task_wait or task_join for its result.";
        match self.request.ct.run_until_cancelled(self.result_of(watch, patience, then)).await {
            Some(answer) => Ok(answer?.noting(&warnings)),
            None => {
                client.stop(Some(vec![id]), None).await?;
                // Its caller has given it up, so the turn is not owed its result.
                client.wait(id).await.map(|_| Answer::default())
            }
        }
    }

    async fn create(&mut self) -> Result<Answer> {
        // Models write bash.
        let shell =
            if find_program("bash", std::env::var_os("PATH").as_deref()).is_some() { "bash" } else { "sh" };
        let line = self.arguments.given("command");
        let spec = TaskSpec {
            description: self.arguments.text("description").or(Some(line.clone())),
            scope: Some(Scope::Session),
            ..TaskSpec::command([shell, "-c", &line])
        };
        let run = self.client.clone().for_tool_calls(self.patience(None)).start(spec).await?;
        Ok(started(run, "task_output reads its output, and task_wait waits for its end."))
    }

    async fn list(&mut self) -> Result<Answer> {
        let filter =
            Filter { history: false, statuses: self.arguments.choice("status").into_iter().collect() };
        let (mut records, kind) = (self.client.list(filter).await?, self.arguments.text("kind"));
        records.retain(|record| kind.as_ref().is_none_or(|kind| *kind == record.kind.to_string()));
        Ok(render::list(records, self.room()).into())
    }

    async fn output(&mut self) -> Result<Answer> {
        let (target, offset) = (self.named_task().await?.into(), self.arguments.count("offset").unwrap_or(0));
        let max_bytes = self.arguments.count("maxBytes").unwrap_or(u64::MAX).min(self.room().bytes as u64);
        let mut query =
            OutputQuery { target, stderr: self.arguments.flag("stderr"), offset, max_bytes, follow: false };
        let mut page = self.client.output(query.clone()).await?;
        let record = self.client.show(page.run).await?.task.record;
        if record.kind == Kind::Agent && !query.stderr && self.has_turned_to_answer(&page) {
            query.offset = 0;
            page = self.client.output(query.clone()).await?;
        }
        Ok(render::page(&record, &page, query.offset, self.room()).into())
    }

    /// An offset into an agent's text so far would skip the beginning of its answer.
    fn has_turned_to_answer(&self, page: &Page) -> bool {
        let Ok(mut runs) = self.read_early.lock() else { return false };
        runs.extend((!page.is_answer).then_some(page.run));
        page.is_answer && runs.remove(&page.run)
    }

    async fn wait(&mut self) -> Result<Answer> {
        let target = self.named_task().await?.into();
        let watch = self.client.watch(vec![target], Until::Delivered).await?;
        self.result_of(watch, self.wait_allowed(), "Call task_wait again to go on waiting.").await
    }

    async fn send(&mut self) -> Result<Answer> {
        let id = self.named_task().await?;
        let patience = self.patience(None);
        let sent =
            tokio::time::timeout(patience, self.client.send(id, self.arguments.given("message"))).await;
        sent.map_err(|_| {
            Code::Busy.because(format!("{id} has not taken the message yet; it may still get it"))
        })??;
        Ok(format!("Sent to {id}.").into())
    }

    async fn stop(&mut self) -> Result<Answer> {
        let id = self.named_task().await?;
        // Watched first, or a join that is waiting would get the result as well.
        let watch = self.client.watch(vec![id.into()], Until::Delivered).await?;
        self.client.stop(Some(vec![id]), self.arguments.millis("graceMs")).await?;
        self.result_of(watch, self.patience(None), "It is being stopped.").await
    }

    /// The result of the one run that is watched, or else `then`.
    async fn result_of(&self, mut watch: Watch, patience: Duration, then: &str) -> Result<Answer> {
        let run = watch.accepted()[0].run;
        Ok(match watch.next(Some(patience), 1).await?.first() {
            Some(task) => Answer {
                text: render::result(task, self.room()),
                told: vec![run],
                receipt: Some(Receipt::Watched(watch)),
                started: None,
            },
            None => {
                let text =
                    format!("Task {} is still running after {}. {then}", run.task, show_duration(patience));
                Answer { started: Some(run), ..text.into() }
            }
        })
    }

    async fn join(&mut self) -> Result<Answer> {
        let (countdown, room) = (Countdown::start(Some(self.wait_allowed())), self.room());
        let turn = self.client.standing().await?.turn;
        let mut delivery = self.client.join(countdown.left()).await?;
        let (mut texts, mut size) = (Vec::new(), 0);
        'filling: loop {
            for task in &delivery.results[texts.len()..] {
                // Only the first is cut to fit. Another waits for a reply that has room for it.
                let result =
                    if size == 0 { render::result(task, room) } else { render::whole_result(task) } + "\n";
                if size > 0 && size + room.size_of(&result) > room.bytes {
                    break 'filling;
                }
                size += room.size_of(&result);
                texts.push((task.record.run_id(), result));
            }
            if delivery.pending.is_empty() || !delivery.more(countdown.left()).await? {
                break;
            }
        }
        delivery.keep(texts.len()).await?;
        delivery.drop_settled().await?;
        texts.retain(|(run, _)| delivery.results.iter().any(|task| task.record.run_id() == *run));
        let mut text: String = texts.into_iter().map(|(_, text)| text).collect();

        let standing = self.client.standing().await?;
        if standing.turn != turn {
            return Ok(
                String::from("The turn ended while this call waited, and its tasks were cancelled.").into()
            );
        }
        let mut remaining = 0;
        for (what, runs) in
            [("Ended, with no room in this reply", &standing.ready), ("Still running", &standing.awaited)]
        {
            remaining += runs.len();
            if !runs.is_empty() {
                let _ = write!(text, "{what}: {}. ", name_some(runs.iter().map(|run| run.task)));
            }
        }
        let _ = match (remaining, delivery.results.len()) {
            (0, 0) => write!(text, "No result is waiting, and no background agent of this turn is running."),
            (0, _) => write!(text, "0 remain: all of this turn's results are delivered."),
            _ => write!(text, "{remaining} remain: call task_join again."),
        };
        let told = delivery.results.iter().map(|task| task.record.run_id()).chain(standing.ready).collect();
        Ok(Answer { text, told, receipt: Some(Receipt::Joined(delivery)), started: None })
    }
}

fn started(run: RunId, next: &str) -> Answer {
    Answer { started: Some(run), ..format!("Started task {}. {next}", run.task).into() }
}
