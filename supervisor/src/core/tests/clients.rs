//! Clients as the real one behaves: each call is sent again after a crash, until it is answered.

use std::collections::BTreeSet;

use subvisor_protocol::isolation::Checkout;
use subvisor_protocol::job::{Source, SpoolId, Spooled};
use subvisor_protocol::messages::{Batch, Control, Reply, Until};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{CallId, Error, RunId, SessionName, Task, TaskId, TaskSpec, Work};

use super::world::World;
use crate::core::{Admission, Answer, Ask, Caller, ConnId, Input};
use crate::planning::Planner;

#[derive(Clone, Debug)]
pub enum Errand {
    Submit { specs: Vec<TaskSpec>, foreground: bool, batch: Option<Batch> },
    Control(Control),
}

pub struct Client {
    pub errand: Errand,
    pub caller: Caller,
    pub is_connected: bool,
    pub is_waiting: bool,
    pub is_done: bool,
    pub answer: Option<Answer>,
    /// `None` until the errand itself is answered.
    remaining: Option<BTreeSet<RunId>>,
    pub unacknowledged: Vec<RunId>,
    pub accepted: Vec<RunId>,
    pub given: Vec<Task>,
    pub refusal: Option<Error>,
}

impl Client {
    fn until(&self) -> Until {
        match &self.errand {
            Errand::Control(Control::Watch { until, .. }) => *until,
            Errand::Control(Control::Stop { .. }) => Until::Ended,
            _ => Until::Delivered,
        }
    }

    pub fn process(&self) -> ProcessId {
        self.caller.process.unwrap()
    }
}

impl World {
    /// A new process with an errand. Gives its number.
    pub fn client(&mut self, session: Option<SessionName>, inside: Option<TaskId>, errand: Errand) -> usize {
        let process = self.new_process();
        let session = inside.map(SessionName::of_task).or(session);
        let caller = Caller {
            conn: ConnId(0),
            call: CallId(process.pid.into()),
            resent: false,
            process: Some(process),
            session,
            inside,
        };
        self.clients.push(Client {
            errand,
            caller,
            is_connected: false,
            is_waiting: false,
            is_done: false,
            answer: None,
            remaining: None,
            unacknowledged: Vec::new(),
            accepted: Vec::new(),
            given: Vec::new(),
            refusal: None,
        });
        self.clients.len() - 1
    }

    /// Reads its answer, or asks its next question.
    pub fn client_acts(&mut self, number: usize) {
        if let Some(answer) = self.clients[number].answer.take() {
            return self.client_reads(number, answer);
        }
        let is_new = !self.clients[number].is_connected;
        if is_new {
            self.clients[number].caller.conn = ConnId(self.new_process().pid as u64);
        }
        let client = &mut self.clients[number];
        client.is_connected = true;
        let control = match (&client.remaining, client.errand.clone()) {
            (None, Errand::Submit { specs, foreground, batch }) => {
                return self.submit(number, specs, foreground, batch);
            }
            (None, Errand::Control(control)) => control,
            (Some(runs), _) if is_new && !runs.is_empty() => Control::Watch {
                targets: runs.iter().map(|&run| run.into()).collect(),
                until: client.until(),
            },
            _ if !client.unacknowledged.is_empty() => Control::Acknowledge(client.unacknowledged.clone()),
            (Some(runs), _) if !runs.is_empty() => Control::Next { timeout: None, most: 2 },
            // One that opened a session stays, to own it.
            (_, Errand::Control(Control::OpenSession)) => return client.is_done = true,
            _ => return self.client_exits(number),
        };
        self.client_asks(number, Ask::Control(control, Vec::new()));
    }

    fn client_asks(&mut self, number: usize, ask: Ask) {
        self.clients[number].is_waiting = true;
        self.note_question(number, &ask);
        self.feed(Input::Ask(self.clients[number].caller.clone(), ask));
    }

    fn submit(&mut self, number: usize, specs: Vec<TaskSpec>, foreground: bool, batch: Option<Batch>) {
        let caller = &self.clients[number].caller;
        let continued = specs
            .iter()
            .find_map(|spec| if let Work::Continue { task, .. } = spec.work { Some(task) } else { None });
        let earlier = continued.and_then(|task| self.entry(task.into()));
        let session = earlier.as_ref().map_or(caller.own_session(), |earlier| {
            self.core.session_to_continue(caller, &earlier.record.session)
        });
        let planner = Planner {
            config: &self.config,
            world: &Default::default(),
            context: &self.core.context(&session),
            home: &self.core.home,
            find_checkout: &|_| {
                Ok((
                    Checkout { repository: "/r".into(), commit: "c".into(), subfolder: String::new() },
                    false,
                ))
            },
        };
        let is_lone_command = matches!(&specs[..], [only] if matches!(only.work, Work::Command { .. }));
        let drafts = specs.into_iter().map(|spec| {
            Ok(planner.plan(spec, earlier.as_ref())?.into_draft(|_| Source::Inline(Box::default())))
        });
        match drafts.collect::<Result<_, Error>>() {
            Ok(drafts) => {
                let admission = Box::new(Admission {
                    session,
                    drafts,
                    foreground,
                    is_tool_call: false,
                    batch,
                    streams: Vec::new(),
                });
                if is_lone_command {
                    self.client_asks(number, Ask::Admit(admission))
                } else {
                    self.spool_and_ask(number, admission)
                }
            }
            Err(error) => self.client_reads(number, Answer::Reply(Reply::Refused(error))),
        }
    }

    fn spool_and_ask(&mut self, number: usize, mut admission: Box<Admission>) {
        let file = SpoolId(self.new_process().pid as u64);
        self.disk.spools.insert(file);
        admission.drafts.iter_mut().for_each(|draft| {
            draft.source = Source::Spooled(Spooled { file, offset: 0, private_bytes: None })
        });
        self.client_asks(number, Ask::Admit(admission));
    }

    fn client_reads(&mut self, number: usize, answer: Answer) {
        let reply = match answer {
            Answer::SpoolFirst(admission) => return self.spool_and_ask(number, admission),
            Answer::Reply(reply) => reply,
        };
        self.check_reception(number, &reply);
        let client = &mut self.clients[number];
        let takes_delivery = client.until() == Until::Delivered;
        let in_background = matches!(client.errand, Errand::Submit { foreground: false, .. });
        let remaining = client.remaining.get_or_insert_default();
        match reply {
            Reply::Accepted(accepted) => {
                client.accepted = accepted.iter().map(|each| each.run).collect();
                remaining.extend(client.accepted.iter().filter(|_| !in_background));
            }
            Reply::Watching(runs) => remaining.extend(runs),
            Reply::Tasks(tasks) | Reply::Joined { results: tasks, .. } => {
                let runs = || tasks.iter().map(|task| task.record.run_id());
                runs().for_each(|run| _ = remaining.remove(&run));
                client.unacknowledged.extend(runs().filter(|_| takes_delivery));
                client.given.extend(tasks);
            }
            Reply::Done => client.unacknowledged.clear(),
            Reply::Refused(error) => {
                client.refusal = Some(error);
                self.client_exits(number);
            }
            _ => {}
        }
    }

    pub fn client_exits(&mut self, number: usize) {
        let client = &mut self.clients[number];
        (client.is_done, client.answer) = (true, None);
        self.dead.insert(client.process());
        if std::mem::take(&mut client.is_connected) {
            let conn = client.caller.conn;
            self.feed(Input::HungUp(conn));
        }
    }
}
