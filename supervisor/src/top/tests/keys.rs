//! What keys and news do.

use std::time::Duration;

use subvisor_protocol::limits::Key;
use subvisor_protocol::{EventKind, Reason, TaskId, Update};

use super::scene::*;
use crate::top::app::Effect;
use crate::top::concern::{Cause, Level};
use crate::top::dialog::Action;
use crate::top::feeds::{News, Piece};

fn stop(task: u64, grace: Option<Duration>) -> Option<Effect> {
    Some(Effect::Act(Action::Stop { task: TaskId(task), grace }))
}

fn set(task: u64, key: Key, value: &str) -> Option<Effect> {
    Some(Effect::Act(Action::Set { task: TaskId(task), key, amount: key.parse(value).unwrap() }))
}

#[test]
fn flagged_tasks_come_first_and_a_quiet_command_is_not_one() {
    let mut scene = Scene::new(80, 24, night());
    scene.keys("t");
    assert_eq!(scene.order(), [SPENDER, SILENT, 4, CALM, 1, 3, 7, 6]);
    let visited = [(); 3].map(|()| scene.keys("n").map_or(scene.selected(), |_| 0));
    assert_eq!(visited, [SILENT, 4, SPENDER]);
}

#[test]
fn a_nested_spender_lifts_its_parent_and_session_and_counts_against_its_parents_cap() {
    let mut scene = Scene::new(80, 24, night());
    let mut parent = night().remove(0);
    let child = with(agent(CALM, "task:1", "", 90.0), |record| record.parent = Some(TaskId(1)));
    parent.limits.set(Key::MaxCostUsd, Key::MaxCostUsd.parse("100").unwrap());
    parent.spent_below = child.record.usage;
    scene.change(vec![parent, child]);
    assert_eq!(scene.order()[..3], [1, CALM, 3]);
    assert_eq!(
        scene.app.yardstick.concern(&scene.app.board.tasks[&TaskId(1)]),
        Some((Level::Alarm, Cause::NearCap))
    );
}

#[test]
fn a_rate_is_known_at_first_sight_and_falls_to_nothing_in_a_minute_of_silence() {
    let mut scene = Scene::new(80, 24, vec![agent(1, "a", "", 15.0)]);
    let rate = |scene: &Scene| f64::from(scene.app.selected().unwrap().cost_a_minute(scene.app.now));
    assert!((0.95..1.05).contains(&rate(&scene)), "{}", rate(&scene));
    scene.app.tick(NOW + Duration::from_secs(60));
    assert_eq!(rate(&scene), 0.0);
    scene.change(vec![agent(1, "a", "", 17.0)]);
    assert_eq!(rate(&scene), 2.0);
}

#[test]
fn the_selection_and_a_confirmation_stay_with_their_task_while_rows_move() {
    let mut scene = Scene::new(80, 24, night());
    scene.keys("tns");
    scene.change((20..60).map(|id| agent(id, "new", "", 900.0)).collect());
    assert!(scene.order().iter().position(|&id| id == SILENT) >= Some(40));
    assert_eq!(scene.keys("y"), stop(SILENT, None));
    assert!(scene.selected() == SILENT && scene.screen().contains(&format!("! {}", TaskId(SILENT))));
}

#[test]
fn only_a_confirmation_stops_and_pasted_text_is_none() {
    let mut scene = Scene::new(80, 24, night());
    for keys in ["s\n", "sn", "ss", "s\x1by", "sky"] {
        assert_eq!(scene.keys(keys), None, "{keys:?}");
    }
    scene.app.paste("sy");
    assert_eq!(scene.keys("y"), None);
    assert_eq!(scene.keys("sK"), stop(SPENDER, Some(Duration::ZERO)));
}

#[test]
fn a_task_that_ended_or_was_continued_since_the_question_is_left_alone() {
    let spender = || night().pop().unwrap();
    for change in [ended(spender(), Some(Reason::Budget)), with(spender(), |record| record.run = 2)] {
        let mut scene = Scene::new(80, 24, night());
        scene.keys("s");
        scene.change(vec![change]);
        assert!(scene.screen().contains("It has ended meanwhile"));
        assert_eq!(scene.keys("y"), None);
    }
}

#[test]
fn extending_adds_to_the_clock_that_runs_out_first() {
    let mut scene = Scene::new(80, 24, night());
    assert_eq!(scene.keys("e\n"), set(SPENDER, Key::StaleTimeout, "1h"));
    assert_eq!(scene.keys("e5m\n"), set(SPENDER, Key::StaleTimeout, "35m"));
    assert_eq!(scene.keys("eoff\n"), set(SPENDER, Key::StaleTimeout, "off"));
    scene.keys("/pytest\ne");
    assert!(scene.screen().contains("has no deadline"));
}

#[test]
fn a_limit_is_completed_and_a_pressing_cap_is_offered() {
    let mut scene = Scene::new(80, 24, night());
    assert_eq!(scene.keys("lcost\t200\n"), set(SPENDER, Key::MaxCostUsd, "200"));
    assert_eq!(scene.keys("/unused\nl500\n"), set(4, Key::MaxToolCalls, "500"));
}

#[test]
fn a_filter_takes_words_flags_and_exclusions() {
    for (filter, ids) in
        [("REVIEW !failed", &[SILENT, 4][..]), ("silent", &[SILENT]), ("invoice", &[1, CALM]), ("zz", &[])]
    {
        let mut scene = Scene::new(80, 24, night());
        scene.keys(&format!("/{filter}\n"));
        assert_eq!(scene.order(), ids, "{filter}");
    }
}

#[test]
fn of_a_thousand_tasks_only_those_in_sight_are_sampled_unless_the_order_needs_all() {
    let mut scene = Scene::new(80, 24, (1..=1000).map(|id| command(id, "default", "sleep")).collect());
    scene.keys("G");
    assert!(scene.screen().contains(&format!(" {} sleep", TaskId(1000))));
    let trees = scene.app.interest().trees;
    assert!(trees.visible.len() < 24 && trees.visible.contains(&TaskId(1000)) && trees.ranked.is_empty());
    scene.keys("<<<");
    assert_eq!(scene.app.interest().trees.ranked.len(), 1000);
}

#[test]
fn ended_tasks_and_old_lines_are_forgotten() {
    let mut scene = Scene::new(80, 24, night());
    scene.hear_events((0..5000).map(|n| EventKind::Text { text: n.to_string() }));
    scene.hear(Piece::Output { is_stderr: false, follows_gap: false, text: "x".repeat(1 << 20) });
    assert!(scene.app.transcript.lines.len() == 1000 && scene.app.transcript.lines[999].text().len() <= 1000);
    let done = |id| with(ended(command(id, "a", ""), None), |record| record.ended_at = Some(ago(id / 100)));
    scene.change((100..5000).map(done).collect());
    assert!((1900..2100).contains(&scene.order().len()));
    scene.app.tick(NOW + Duration::from_secs(601));
    assert_eq!(scene.order().len(), 7);
}

#[test]
fn a_scrolled_transcript_stands_still_until_it_is_followed_again() {
    let mut scene = Scene::new(80, 24, night());
    scene.hear_events((0..100).map(|n| EventKind::Text { text: format!("step {n}.") }));
    scene.keys("\ng");
    scene.hear(Piece::Unreadable("the newest".into()));
    let screen = scene.screen();
    assert!(
        screen.contains("step 0.") && screen.contains("step 15.") && !screen.contains("the newest"),
        "{screen}"
    );
    scene.keys("G");
    assert!(scene.screen().contains("the newest"));
}

#[test]
fn a_late_piece_of_another_tasks_transcript_is_dropped() {
    let mut scene = Scene::new(80, 24, night());
    let earlier = scene.app.subject.unwrap();
    scene.keys("j");
    scene.app.hear(News::Transcript(earlier, Piece::Unreadable("late".into())));
    assert!(scene.app.transcript.lines.is_empty());
}

#[test]
fn a_new_supervisor_keeps_the_selection() {
    let mut scene = Scene::new(80, 24, night());
    scene.keys("n");
    scene.app.hear(News::Survey(Update::Disconnected));
    scene.app.hear(News::Survey(Update::Whole(night().split_off(3))));
    assert_eq!((scene.order().len(), scene.keys("sy")), (5, stop(SILENT, None)));
}
