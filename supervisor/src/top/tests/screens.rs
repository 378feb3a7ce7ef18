//! What is drawn. After a wanted change, `INSTA_UPDATE=always cargo test top::` renews the snapshots.

use insta::assert_snapshot;
use ratatui::style::{Color, Modifier};
use subvisor_protocol::{EventKind, Update};

use super::scene::*;
use crate::top::feeds::{News, Piece};

const NASTY: &str = "\x1b[2J\x1b]0;title\x07\r\u{9b}31m\u{202e}日本語👩‍👩‍👧e\u{301}";

fn watched(width: u16, height: u16) -> Scene {
    let mut scene = Scene::new(width, height, night());
    for round in 1..=20 {
        scene.change(vec![with(night().pop().unwrap(), |record| {
            record.usage = agent(SPENDER, "-", "", 41.0 + f64::from(round * round) / 400.0).record.usage;
            (record.tool_calls, record.last_progress_at) = (Some(38 + round as u64), Some(scene.app.now));
        })]);
    }
    scene.hear_events([
        EventKind::Started { pid: 4102, attempt: 1 },
        EventKind::Text { text: "The test still fails.\n\nI will read the parser once more, as the fault may be in the way that it treats an empty basket.".into() },
        EventKind::ToolCall { name: "Read".into(), input: Some("src/parser.rs".into()) },
        EventKind::ToolResult { output: "fn parse() {\n    todo()\n}".into() },
    ]);
    scene
}

fn after(keys: &str) -> String {
    let mut scene = watched(80, 24);
    scene.keys(keys);
    scene.screen()
}

#[test]
fn the_table_at_three_sizes() {
    assert_snapshot!("usual", watched(80, 24).screen());
    assert_snapshot!("wide", watched(160, 30).screen());
    assert_snapshot!("small", watched(50, 10).screen());
}

#[test]
fn dialogs_and_help() {
    assert_snapshot!("stop", after("/migrate\ns"));
    assert_snapshot!("extend", after("esoon\n"));
    assert_snapshot!("limit", after("lmax"));
    assert_snapshot!("help", after("?"));
}

#[test]
fn other_arrangements() {
    assert_snapshot!("flat_by_memory", after("t<<<"));
    assert_snapshot!("filtered", after("/pytest"));
    assert_snapshot!("zoomed", after("\n"));
}

#[test]
fn no_tasks_and_no_supervisor() {
    assert_snapshot!("empty", Scene::new(80, 8, Vec::new()).screen());
    let mut scene = watched(80, 8);
    scene.app.hear(News::Survey(Update::Disconnected));
    scene.keys("s");
    assert_snapshot!("out_of_date", scene.screen());
}

#[test]
fn a_commands_streams_are_joined_by_whole_lines() {
    let mut scene = Scene::new(80, 12, vec![command(1, "default", "cargo build")]);
    for (is_stderr, text) in [(false, "one\r\ntw"), (true, "10%\r20%\r"), (false, "o\n"), (true, "done\n")] {
        scene.hear(Piece::Output { is_stderr, follows_gap: false, text: text.into() });
    }
    let lines: Vec<_> = scene.app.transcript.lines.iter().map(|line| line.text()).collect();
    assert_eq!(lines, ["one", "two", "done"]);
}

#[test]
fn no_size_breaks_any_screen_and_no_control_character_reaches_one() {
    let nasty = with(agent(1, "日本語", &NASTY.repeat(9), 1e12), |record| {
        let text = || Some(NASTY.to_owned());
        (record.role, record.model, record.message) = (text(), text(), text());
        (record.last_tool, record.last_tool_input, record.cwd) = (text(), text(), NASTY.into());
        (record.tool_calls, record.usage.input_tokens) = (Some(u64::MAX), Some(u64::MAX));
    });
    for (width, height) in
        [0, 1, 2, 9, 31, 80, 200].into_iter().flat_map(|w| [0, 1, 2, 5, 16, 24].map(|h| (w, h)))
    {
        for keys in ["", "t", "\n", "s", "ex\n", "l", "?", "/\u{202e}"] {
            let mut scene = Scene::new(width, height, vec![nasty.clone()]);
            scene.hear_events([EventKind::Text { text: NASTY.into() }]);
            scene.hear(Piece::Output { is_stderr: true, follows_gap: true, text: NASTY.into() });
            scene.keys(keys);
            let drawn = scene.draw(true);
            let mut characters = drawn.buffer().content.iter().flat_map(|cell| cell.symbol().chars());
            assert!(!characters.any(|c| c.is_control() || c == '\u{202e}'), "{drawn}");
        }
    }
}

#[test]
fn a_flag_is_coloured_and_the_selection_shows_without_colour() {
    let mut scene = watched(80, 24);
    let marks = |scene: &mut Scene, has_colour| {
        let drawn = scene.draw(has_colour);
        let cells = drawn.buffer().content.iter().filter(|cell| cell.symbol() == "!");
        cells.map(|cell| (cell.fg, cell.modifier.contains(Modifier::REVERSED))).collect::<Vec<_>>()
    };
    assert_eq!(marks(&mut scene, true), [(Color::Red, true), (Color::Red, false), (Color::Yellow, false)]);
    assert_eq!(marks(&mut scene, false), [true, false, false].map(|chosen| (Color::Reset, chosen)));
}
