//! The `text` runner: the prompt on stdin, the answer on stdout.

use super::{Brief, Definition, Invocation, Started};

pub const DEFINITION: Definition =
    Definition { takes_messages: false, reports_tokens: false, reports_cost: false, is_silent: true, start };

fn start(brief: &Brief) -> Started {
    let program = brief.program;
    let stdin = match &program.instructions {
        Some(instructions) => format!("{instructions}\n\n{}", brief.prompt),
        None => brief.prompt.into(),
    };
    let mut invocation = Invocation::plain(program.argv.clone(), stdin.into());
    invocation.env.insert("SUBVISOR_PERMISSIONS".into(), program.permissions.to_string().into());
    invocation.env.extend(program.model.iter().map(|model| ("SUBVISOR_MODEL".into(), model.into())));
    (invocation, None)
}
