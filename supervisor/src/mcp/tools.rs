//! The eight tools as a model sees them. Schemas and the checks of arguments both come from here.

use rmcp::model::{MetaObject, ToolAnnotations};
use serde_json::{Map, Value, json};
use strum::{EnumString, IntoStaticStr, VariantArray, VariantNames};
use subvisor_protocol::{Scope, Status};

#[derive(Clone, Copy, PartialEq, Eq, EnumString, IntoStaticStr, VariantArray, VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Tool {
    Agent,
    TaskCreate,
    TaskList,
    TaskOutput,
    TaskWait,
    TaskJoin,
    TaskSend,
    TaskStop,
}

pub struct Parameter {
    pub name: &'static str,
    pub shape: Shape,
    pub is_required: bool,
    meaning: &'static str,
}

#[derive(Clone, Copy)]
pub enum Shape {
    Text,
    Flag,
    /// A whole number, and the least that it may be.
    Count(u64),
    OneOf(&'static [&'static str]),
}

const fn optional(name: &'static str, shape: Shape, meaning: &'static str) -> Parameter {
    Parameter { name, shape, is_required: false, meaning }
}

const fn required(name: &'static str, meaning: &'static str) -> Parameter {
    Parameter { name, shape: Shape::Text, is_required: true, meaning }
}

const TASK: Parameter = required("taskId", "The task's id");
const DESCRIPTION: Parameter = optional("description", Shape::Text, "A few words to know it by");
const TIMEOUT: Parameter =
    optional("timeoutMs", Shape::Count(0), "Leave out for the longest wait; at most 600000");

impl Tool {
    pub fn name(self) -> &'static str {
        self.into()
    }

    fn description(self) -> &'static str {
        match self {
            Self::Agent => {
                "Run a subagent in its own process and return its answer. It sees only the prompt. With \
                 run_in_background it returns an id at once: go on with other work, then call task_join \
                 before your final answer. Do not poll."
            }
            Self::TaskCreate => {
                "Start a shell command in the background, such as a server or a long build. It runs until \
                 it ends, is stopped, or this session ends. task_join does not wait for it; task_wait does."
            }
            Self::TaskList => {
                "List this session's tasks. To wait for one, use task_wait or task_join instead."
            }
            Self::TaskOutput => {
                "Read a page of a command's output or an agent's whole answer. It does not wait."
            }
            Self::TaskWait => "Wait until one task ends and return its result. Giving up leaves it running.",
            Self::TaskJoin => {
                "Wait for this turn's background agents and return each result that you have not seen. \
                 Call it once you have nothing else to do, and again while it says that some remain."
            }
            Self::TaskSend => {
                "Send a message to a running agent. For one that has ended, call agent with its task_id."
            }
            Self::TaskStop => "Stop a task and all its processes, and return what it had produced.",
        }
    }

    pub fn parameters(self) -> &'static [Parameter] {
        use Shape::{Count, Flag, OneOf, Text};
        match self {
            Self::Agent => {
                const {
                    &[
                        required("prompt", "The whole task, with all the context that it needs"),
                        DESCRIPTION,
                        optional("subagent_type", Text, "The role to run; a continued task keeps its own"),
                        optional("run_in_background", Flag, "Return the id at once (default false)"),
                        optional(
                            "task_id",
                            Text,
                            "Continue this ended task's conversation instead of starting afresh",
                        ),
                        optional(
                            "timeout_ms",
                            Count(1),
                            "Stop it, and each continuation, after this many milliseconds",
                        ),
                        optional("cwd", Text, "The folder to work in"),
                        optional("read_only", Flag, "Let it change nothing"),
                        optional("worktree", Flag, "Give it a git worktree of its own, from HEAD"),
                        optional(
                            "scope",
                            OneOf(Scope::VARIANTS),
                            "With session it outlives this turn, and is not joined",
                        ),
                    ]
                }
            }
            Self::TaskCreate => const { &[required("command", "A shell line"), DESCRIPTION] },
            Self::TaskList => {
                const {
                    &[
                        optional("status", OneOf(Status::VARIANTS), "Only these"),
                        optional("kind", OneOf(&["agent", "command"]), "Only these"),
                    ]
                }
            }
            Self::TaskOutput => {
                const {
                    &[
                        TASK,
                        optional("offset", Count(0), "The byte to begin at (default 0)"),
                        optional("maxBytes", Count(1), "Leave out for as much as fits"),
                        optional("stderr", Flag, "Read its standard error instead"),
                    ]
                }
            }
            Self::TaskWait => &[TASK, TIMEOUT],
            Self::TaskJoin => &[TIMEOUT],
            Self::TaskSend => const { &[TASK, required("message", "What to tell it")] },
            Self::TaskStop => {
                const { &[TASK, optional("graceMs", Count(0), "How long it has to end by itself")] }
            }
        }
    }

    /// `roles` is the list of those that `agent` can run.
    pub fn describe(self, roles: &str) -> rmcp::model::Tool {
        let parameters = || self.parameters().iter();
        let properties: Map<_, _> = parameters().map(|each| (each.name.into(), each.schema())).collect();
        let required: Vec<_> = parameters().filter(|each| each.is_required).map(|each| each.name).collect();
        let schema = object(json!({"type": "object", "properties": properties, "required": required}));
        let description = match self {
            Self::Agent => format!("{}\n{roles}", self.description()),
            _ => self.description().into(),
        };
        let only_reads = matches!(self, Self::TaskList | Self::TaskOutput | Self::TaskWait | Self::TaskJoin);
        let annotations = ToolAnnotations::new()
            .read_only(only_reads)
            .destructive(!only_reads)
            .open_world(matches!(self, Self::Agent | Self::TaskCreate | Self::TaskSend));
        let tool = rmcp::model::Tool::new(self.name(), description, schema).with_annotations(annotations);
        match self {
            // Claude Code would hide them behind its tool search.
            Self::Agent | Self::TaskJoin => {
                tool.with_meta(MetaObject(object(json!({"anthropic/alwaysLoad": true}))))
            }
            _ => tool,
        }
    }
}

impl Parameter {
    /// Plain enough for every model's API: no unions, formats or references.
    fn schema(&self) -> Value {
        let mut schema = match self.shape {
            Shape::Text => json!({"type": "string"}),
            Shape::Flag => json!({"type": "boolean"}),
            Shape::Count(least) => json!({"type": "integer", "minimum": least}),
            Shape::OneOf(names) => json!({"type": "string", "enum": names}),
        };
        schema["description"] = self.meaning.into();
        schema
    }
}

fn object(value: Value) -> Map<String, Value> {
    if let Value::Object(fields) = value { fields } else { Map::new() }
}
