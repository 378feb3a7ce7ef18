//! The `text` runner: the prompt on stdin, the answer on stdout.

use super::{Brief, Definition, Started};

pub(super) const DEFINITION: Definition = Definition {
    cli: None,
    takes_messages: false,
    reports_tokens: false,
    reports_cost: false,
    keeps_own_budget: false,
    is_silent: true,
    start,
};

fn start(brief: &Brief) -> Started {
    let (program, mut call) = (brief.program, brief.invocation());
    call.argv.extend(program.args.clone());
    call.stdin = brief.instructed_prompt().into();
    call.env.insert("SUBVISOR_PERMISSIONS".into(), program.permissions.to_string().into());
    call.env.extend(program.model.iter().map(|model| ("SUBVISOR_MODEL".into(), model.into())));
    Ok((call, None))
}
