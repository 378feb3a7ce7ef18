//! `top` on a terminal, read through an emulator.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::process::Child;
use std::sync::{Arc, Mutex};

use nix::pty::{Winsize, openpty};
use nix::sys::signal::Signal;
use nix::sys::termios::{Termios, tcgetattr};

use crate::harness::{Rig, eventually, procs, until};
use crate::support::GATE;

const TOP: &str = "exec subvisor top";

struct Terminal {
    child: Child,
    keyboard: File,
    line: OwnedFd,
    modes_before: Termios,
    emulator: Arc<Mutex<vt100::Parser>>,
}

impl Terminal {
    /// A shell line in a session of its own, with a terminal of 80 by 24.
    fn open(rig: &Rig, script: &str) -> Self {
        let pty = openpty(&Winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 }, None).unwrap();
        let (line, keyboard) = (pty.slave, File::from(pty.master));
        let modes_before = tcgetattr(&line).unwrap();
        let stream = || line.try_clone().unwrap();
        let mut command = rig.program("setsid");
        command.args(["--ctty", "sh", "-c", script]).env("TERM", "xterm");
        let child = command.stdin(stream()).stdout(stream()).stderr(stream()).spawn().unwrap();
        let emulator = Arc::new(Mutex::new(vt100::Parser::new(24, 80, 0)));
        let (mut display, fed) = (keyboard.try_clone().unwrap(), emulator.clone());
        std::thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut bytes) {
                fed.lock().unwrap().process(&bytes[..count]);
            }
        });
        Self { child, keyboard, line, modes_before, emulator }
    }

    fn screen(&self) -> vt100::Screen {
        self.emulator.lock().unwrap().screen().clone()
    }

    #[track_caller]
    fn shows(&self, text: &str) -> &Self {
        eventually(&format!("the screen shows {text:?}"), || self.screen().contents().contains(text));
        self
    }

    fn press(&self, keys: &str) -> &Self {
        (&self.keyboard).write_all(keys.as_bytes()).unwrap();
        self
    }

    #[track_caller]
    fn is_restored(&self) {
        eventually("the terminal is as it was", || {
            let screen = self.screen();
            let is_plain = !screen.alternate_screen() && !screen.hide_cursor() && !screen.bracketed_paste();
            is_plain && tcgetattr(&self.line).unwrap() == self.modes_before
        });
    }

    #[track_caller]
    fn exits_restored(mut self, code: i32) {
        assert_eq!(until("it exits", || self.child.try_wait().unwrap()).code(), Some(code));
        self.is_restored();
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}", self.screen().contents());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn agent(rig: &Rig, description: &str, script: &str) -> String {
    let id = rig.start(&["--description", description, "--timeout", "5m", "--agent", "scripted", script]);
    rig.running(&id);
    id
}

#[test]
fn the_spender_is_chosen_and_only_it_is_stopped() {
    let rig = Rig::new();
    let calm = agent(&rig, "calm", "usage 10 1 0.01; hang");
    let spender = agent(&rig, "costly", "usage 9000 100 7; say Once more.; tool Bash make; hang");
    eventually("it has spent", || rig.show(&spender)["toolCalls"] == 1);
    let top = Terminal::open(&rig, TOP);
    top.shows(&format!("{spender} spending costly")).shows("Once more.").shows("→ Bash");
    top.press("s").shows(&format!("Stop {spender}")).press("y").shows("1 cancelled");
    assert_fields!(rig.show(&spender), {"status": "cancelled", "reason": "stopped"});
    assert_fields!(rig.show(&calm), {"status": "running"});
    top.press("q");
    top.exits_restored(0);
}

#[test]
fn a_deadline_is_extended_and_a_refusal_is_shown() {
    let rig = Rig::new();
    let id = agent(&rig, "slow", "say Working.; hang");
    let top = Terminal::open(&rig, TOP);
    top.shows("by timeoutMs").press("e").shows("timeoutMs is 5m").press("2h\r").shows("is now 2h5m");
    assert_fields!(rig.show(&id), {"limits.timeoutMs": 125 * 60_000});
    top.shows("by staleTimeoutMs").press("lmaxResultBytes=999\r").shows("cannot be changed");
}

#[test]
fn a_task_that_starts_later_shows_its_figures_and_the_end_of_both_streams() {
    let rig = Rig::new();
    let top = Terminal::open(&rig, TOP);
    top.shows("No live or recent tasks");
    let script = format!("seq 200000; {GATE}; printf '\\033[2Jgone' >&2; sleep 600");
    rig.start_sh(&["--description", "counting"], &script);
    top.shows("200000").shows("memory ");
    rig.write("go", "");
    top.shows("\\u{1b}[2Jgone").shows("199999").shows("1 running");
}

#[test]
fn it_follows_a_task_through_a_crash_and_a_restart_of_the_supervisor() {
    let rig = Rig::new();
    let id = agent(&rig, "patient", "repeat 3 receive & say Heard {message}.; hang");
    let top = Terminal::open(&rig, TOP);
    top.shows("started as pid");
    assert!(rig.signal(rig.supervisor(), Signal::SIGKILL));
    top.shows("the supervisor is back");
    rig.call(&["send", &id, "one"]).ok();
    top.shows("Heard one.").press("j").shows("? help");
    rig.call(&["restart"]).ok();
    top.shows("the supervisor is back");
    rig.call(&["send", &id, "two"]).ok();
    top.shows("Heard two.").press("sy").shows("1 cancelled");
}

#[test]
fn it_does_not_undo_a_shutdown_and_finds_the_next_supervisor() {
    let rig = Rig::new();
    rig.start(&["--", "sleep", "600"]);
    agent(&rig, "idle", "hang");
    let top = Terminal::open(&rig, TOP);
    top.shows("2 running");
    rig.call(&["shutdown"]).ok();
    top.shows("Out of date").press("j").shows("Out of date for 2s").press("k").shows("Out of date for 3s");
    assert_fields!(rig.json(&["status"]), {"running": false});
    rig.start(&["--description", "afterwards", "--", "sleep", "600"]);
    top.shows("afterwards").shows("2 cancelled");
}

#[test]
fn the_terminal_is_restored_after_an_interrupt_and_each_signal() {
    let rig = Rig::new();
    let top = Terminal::open(&rig, TOP);
    top.shows("? help").press("/\x03");
    top.exits_restored(0);
    for signal in [Signal::SIGTERM, Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT] {
        let top = Terminal::open(&rig, TOP);
        assert!(top.shows("? help").screen().alternate_screen());
        assert!(rig.signal(top.child.id() as i32, signal));
        top.exits_restored(128 + signal as i32);
    }
}

#[test]
fn a_shell_gets_its_terminal_at_ctrl_z_or_sigtstp_and_the_screen_comes_back_whole() {
    let rig = Rig::new();
    let script = "set -m; sh -c 'echo $$ > pid; exec subvisor top'; read -r _; fg; read -r _; fg";
    let top = Terminal::open(&rig, script);
    let pid = rig.read_when_written("pid").parse().unwrap();
    let is_away_and_back = || {
        eventually("it is stopped", || procs::is_stopped(pid));
        top.is_restored();
        top.press("\n").shows("? help").shows("No live or recent tasks");
    };
    top.shows("? help").press("\x1a");
    is_away_and_back();
    assert!(rig.signal(pid, Signal::SIGTSTP));
    is_away_and_back();
    top.press("q");
    top.exits_restored(0);
}

#[test]
fn no_color_leaves_no_colour() {
    let rig = Rig::new();
    agent(&rig, "plain", "usage 1 1 9; hang");
    let is_coloured = |script: &str| {
        let screen = Terminal::open(&rig, script).shows("spending").shows("q quit").screen();
        assert!(screen.cell(5, 3).unwrap().inverse(), "the selection does not show");
        (0..24 * 80).any(|at| screen.cell(at / 80, at % 80).unwrap().fgcolor() != vt100::Color::Default)
    };
    assert!(is_coloured(TOP) && !is_coloured(&format!("NO_COLOR=1 {TOP}")));
}

#[test]
fn with_no_terminal_or_with_json_it_points_to_list_and_starts_nothing() {
    let rig = Rig::new();
    let piped = rig.call(&["top"]);
    assert!(
        piped.code == 125 && piped.stderr.contains("subvisor list") && piped.stdout.is_empty(),
        "{piped:?}"
    );
    assert!(rig.call_json(&["top"]).refused("unsupported").contains("list --json"));
    assert_fields!(rig.json(&["status"]), {"running": false});
}
