//! What a person reads: tables, colour, progress and help.

use std::fs::File;
use std::io::Read;

use nix::pty::{Winsize, openpty};
use unicode_width::UnicodeWidthStr;

use crate::harness::Rig;

const NASTY: &str = "\x1b[2J\x1b]0;title\x07 two\nlines\r\u{9b}31m \u{202e}";

/// All that a call writes to a terminal of this width.
fn on_terminal(rig: &Rig, columns: u16, variables: &[(&str, &str)], args: &[&str]) -> String {
    let pty = openpty(&Winsize { ws_row: 24, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
    let mut command = rig.command(args);
    command.env("TERM", "xterm").envs(variables.iter().copied());
    let mut child = command
        .stdout(pty.slave.try_clone().unwrap())
        .stderr(pty.slave.try_clone().unwrap())
        .spawn()
        .unwrap();
    // Other tests' children inherit the terminal, so its end is marked instead of awaited.
    let marker = std::thread::spawn(move || child.wait().map(|_| nix::unistd::write(pty.slave, b"\0")));
    let bytes = std::io::BufReader::new(File::from(pty.master)).bytes().map(Result::unwrap);
    let shown = String::from_utf8(bytes.take_while(|&byte| byte != 0).collect()).unwrap();
    marker.join().unwrap().unwrap().unwrap();
    shown
}

fn with_awkward_tasks() -> (Rig, String) {
    let rig = Rig::new();
    let session = "a-session-with-quite-a-long-name-indeed";
    rig.call(&["run", "--session", session, "--description", &"日本語".repeat(40), "--", "false"]);
    let script = format!("usage 1 1 0.5; tool {0} {0}; say {0}; error {0}", NASTY.replace([';', '\n'], ""));
    let id = rig.start(&["--description", NASTY, "--agent", "scripted", &script]);
    rig.wait(&id);
    (rig, id)
}

#[test]
fn tables_fit_eighty_columns() {
    let (rig, _) = with_awkward_tasks();
    for (verb, lines) in [(&["list"][..], 4), (&["session", "list"], 3)] {
        let table = rig.call(verb).ok().stdout;
        assert!(table.lines().count() == lines && table.lines().all(|line| line.width() <= 80), "{table}");
    }
}

#[test]
fn no_view_on_a_pipe_holds_colour_or_a_tasks_control_characters() {
    let (rig, id) = with_awkward_tasks();
    for verb in [&["list"][..], &["show", &id], &["events"], &["stop", &id], &["session", "list"]] {
        let page = rig.call(verb).ok().stdout;
        assert!(!page.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{page:?}");
    }
}

#[test]
fn a_terminal_gets_colour_and_its_own_width() {
    let (rig, _) = with_awkward_tasks();
    assert!(on_terminal(&rig, 80, &[], &["list"]).contains("\x1b[31mfailed"));
    let plain = on_terminal(&rig, 120, &[("NO_COLOR", "1")], &["list"]);
    let widest = plain.lines().map(str::width).max().unwrap();
    assert!(!plain.contains('\x1b') && (118..=120).contains(&widest), "{plain}");
}

#[test]
fn an_agent_shows_its_id_on_a_terminal_and_only_its_answer_on_a_pipe() {
    let rig = Rig::new();
    let args = ["run", "--agent", "scripted", "tool read x; sleep 300ms; answer hello"];
    let shown = on_terminal(&rig, 80, &[], &args);
    assert!(shown.contains(&rig.first_task()) && shown.ends_with("hello\r\n"), "{shown:?}");
    let ran = rig.call(&args).ok();
    assert_eq!((ran.stdout.trim_end(), &*ran.stderr), ("hello", ""));
}

#[test]
fn an_agents_answer_cannot_act_on_a_terminal_and_is_exact_on_a_pipe() {
    let (rig, answer) = (Rig::new(), "a\tb\n\x1b]0;title\x07");
    let run = ["run", "--runner", "text", "--prompt", answer, "--", "cat"];
    assert_eq!(rig.call(&run).ok().stdout, answer);
    let (id, cut) = (rig.first_task(), [&["run", "--set", "maxResultBytes=5B"], &run[1..]].concat());
    for args in [&run[..], &cut, &["wait", &id], &["output", &id]] {
        let shown = on_terminal(&rig, 80, &[], args);
        assert!(shown.contains("a\tb\r\n\\u{1b}]0;title\\u{7}\r\n"), "{args:?}: {shown:?}");
    }
}

#[test]
fn a_batch_shows_a_progress_bar_on_a_terminal() {
    let rig = Rig::new();
    rig.write("jobs", "{\"command\": [\"true\"]}\n".repeat(3));
    let shown = on_terminal(&rig, 80, &[], &["batch", "jobs"]);
    assert!(shown.contains("/3 ") && shown.contains("3 completed"), "{shown:?}");
    assert_eq!(rig.call(&["batch", "jobs"]).ok().stderr, "subvisor: 3 completed\n");
}

#[test]
fn every_help_has_an_example_of_its_verb() {
    let rig = Rig::new();
    let (mut verbs, mut seen) = (vec![String::from("subvisor")], 0);
    while let Some(verb) = verbs.pop() {
        let help = rig.shell(&format!("{verb} --help")).ok().stdout;
        assert!(help.split_once("Example").is_some_and(|(_, example)| example.contains(&verb)), "{help}");
        let listed =
            help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        verbs.extend(names.filter(|name| !["", "help"].contains(name)).map(|name| format!("{verb} {name}")));
        seen += 1;
    }
    assert!(seen > 20);
}

#[test]
fn output_on_a_terminal_points_to_a_standard_error_that_it_leaves_out() {
    let rig = Rig::new();
    for (script, points) in [("echo compiling >&2", true), ("echo done", false)] {
        let id = rig.start(&["--", "sh", "-c", script]);
        rig.wait(&id);
        assert_eq!(on_terminal(&rig, 80, &[], &["output", &id]).contains("--stderr"), points);
        assert_eq!(rig.call(&["output", &id]).ok().stderr, "");
    }
}
