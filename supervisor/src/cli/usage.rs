//! A wrong command line, explained in one line that gives the way out.

use std::ffi::OsString;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Arg, Command, CommandFactory};
use subvisor_protocol::text::{clip, quote, suggest, suggest_or_list};

use super::Cli;
use super::run::AFTER_DASHES;

/// What other tools call our verbs.
const SYNONYMS: [(&[&str], &str); 11] = [
    (&["ls", "ps", "jobs", "tasks"], "list"),
    (&["log", "logs", "cat", "result"], "output"),
    (&["tail", "follow", "attach"], "output --follow"),
    (&["kill", "cancel", "abort"], "stop"),
    (&["start", "add", "spawn", "submit", "exec"], "run"),
    (&["info", "inspect", "describe", "get"], "show"),
    (&["resume"], "continue"),
    (&["roles", "agents"], "config show"),
    (&["init", "install"], "setup HOST"),
    (&["uninstall"], "setup HOST --remove"),
    (&["version"], "--version"),
];

pub fn explain(error: &clap::Error, args: &[OsString]) -> String {
    let verb = verb_of(args);
    let name = verb.get_bin_name().unwrap_or("subvisor");
    let typed = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let (word, argument) = (typed(ContextKind::InvalidSubcommand), typed(ContextKind::InvalidArg));
    let why = match error.kind() {
        ErrorKind::ValueValidation => return in_claps_words(error),
        ErrorKind::InvalidSubcommand => {
            return format!("there is no command {}; {}", quote(&word), instead_of_verb(&verb, &word));
        }
        // clap knows best where a flag came before its verb.
        ErrorKind::UnknownArgument if !verb.has_subcommands() => {
            format!("`{name}` takes no {}; {}", quote(&argument), instead_of_argument(&verb, &argument, args))
        }
        ErrorKind::MissingRequiredArgument => {
            let example = example(&verb, name).map(|example| format!(", as in `{example}`"));
            format!("`{name}` needs {argument}{}", example.unwrap_or_default())
        }
        _ => in_claps_words(error),
    };
    format!("{why} (see `{name} --help`)")
}

/// The innermost verb that the line names.
fn verb_of(args: &[OsString]) -> Command {
    let matches = Cli::command().ignore_errors(true).try_get_matches_from(args).ok();
    let mut root = Cli::command();
    root.build();
    let names = std::iter::successors(matches.as_ref().and_then(|all| all.subcommand()), |(_, rest)| {
        rest.subcommand()
    });
    names.fold(&root, |verb, (name, _)| verb.find_subcommand(name).unwrap_or(verb)).clone()
}

fn instead_of_verb(parent: &Command, typed: &str) -> String {
    let verbs: Vec<_> = parent.get_subcommands().map(Command::get_name).collect();
    if parent.get_name() != "subvisor" {
        return suggest_or_list(typed, &verbs);
    }
    let synonym = SYNONYMS.iter().find(|(words, _)| words.contains(&typed));
    (synonym.map(|(_, ours)| format!("use `subvisor {ours}`")))
        .or_else(|| suggest(typed, verbs))
        .unwrap_or_else(|| {
            "`subvisor --help` lists them, and `subvisor run -- PROGRAM` runs a program".into()
        })
}

fn instead_of_argument(verb: &Command, typed: &str, args: &[OsString]) -> String {
    let flags = || verb.get_arguments().filter_map(Arg::get_long);
    let is_flag = typed.starts_with('-');
    // Without the dashes, which would make all flags look alike.
    let similar = suggest(typed.trim_start_matches('-'), flags()).filter(|_| is_flag);
    match (similar, verb.get_name(), is_flag) {
        (Some(similar), ..) => similar.replacen('`', "`--", 1),
        (_, "run", _) if typed == "--bg" || typed == "--detach" => "did you mean `--background`?".into(),
        (_, "run", _) if args.iter().any(|arg| arg == "--" || arg == "--agent") => {
            "only its own options may stand before `--`".into()
        }
        (_, "run", _) => AFTER_DASHES.into(),
        (_, "continue" | "send", _) => {
            "put the text in quotes, and after `--` if it begins with a dash".into()
        }
        (_, "status", false) => "`subvisor show ID` shows a task".into(),
        (_, "join", false) => "`subvisor wait ID` waits for one task".into(),
        (_, "wait", true) if typed == "--all" => "`subvisor join` waits for all".into(),
        _ => {
            let own = verb.get_arguments().filter(|arg| !arg.is_global_set() && arg.get_id() != "help");
            let own: Vec<_> = own.map(Arg::to_string).collect();
            format!("it takes {}", if own.is_empty() { "no arguments".into() } else { own.join(", ") })
        }
    }
}

fn example(verb: &Command, name: &str) -> Option<String> {
    let help = verb.get_after_help()?.to_string();
    help.lines().map(str::trim).find(|line| line.starts_with(name)).map(Into::into)
}

fn in_claps_words(error: &clap::Error) -> String {
    // What was typed may be a whole prompt, which would bury the cause.
    let text = error.context().fold(error.to_string(), |text, (_, value)| match value {
        ContextValue::String(typed) => text.replace(typed, &clip(typed, 100)),
        _ => text,
    });
    let lines = text
        .lines()
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more information"));
    let words: Vec<_> = lines.map(str::trim).filter(|line| !line.is_empty()).collect();
    words.join(" ").trim_start_matches("error: ").replace(" tip: ", "; ")
}
