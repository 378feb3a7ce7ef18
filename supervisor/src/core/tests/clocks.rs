//! Each clock, at its default value.

use std::time::Duration;

use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::Control;
use subvisor_protocol::{Code, Reason, Runner, Status, TaskId, TaskSpec, Work};

use super::clients::Errand;
use super::world::World;
use super::{MINUTE, SECOND};
use crate::config::{Config, Role};

const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(24 * 3600);

fn world() -> World {
    World::new(Config::default())
}

fn agent() -> TaskSpec {
    TaskSpec::agent("scripted", "work")
}

fn with(mut spec: TaskSpec, key: Key, value: &str) -> TaskSpec {
    spec.limits.set(key, key.parse(value).unwrap());
    spec
}

/// Asserts that the task is stopped when `after` has passed and no sooner, and gives the message.
#[track_caller]
fn stopped_after(world: &mut World, id: TaskId, after: Duration, reason: Reason) -> String {
    world.pass(after - SECOND);
    assert_eq!(world.record(id).reason, None);
    world.pass(SECOND);
    assert_eq!(world.record(id).reason, Some(reason));
    world.pass(5 * SECOND);
    assert_eq!(world.record(id).status, reason.status());
    world.record(id).message.unwrap()
}

/// Makes progress every five minutes.
fn work_for(world: &mut World, id: TaskId, duration: Duration) {
    for _ in 0..duration.as_secs() / 300 {
        world.pass(5 * MINUTE);
        world.progress(id);
    }
}

#[test]
fn an_agent_that_never_speaks_is_stopped_after_ten_minutes() {
    let mut world = world();
    let id = world.start(agent());
    let message = stopped_after(&mut world, id, 10 * MINUTE, Reason::NoFirstProgress);
    assert_eq!(message, "It showed no first progress in 10m; messageStalenessTimeoutMs is 10m.");
}

#[test]
fn an_agent_that_falls_silent_is_stale_after_thirty_minutes_and_that_beats_its_ttl() {
    let mut world = world();
    let id = world.start(agent());
    work_for(&mut world, id, 10 * MINUTE);
    assert_eq!(
        stopped_after(&mut world, id, 30 * MINUTE, Reason::Stale),
        "It showed no progress for 30m; staleTimeoutMs is 30m."
    );
}

#[test]
fn an_agent_that_keeps_streaming_outlives_the_stale_clock_and_meets_the_hour() {
    let mut world = world();
    let id = world.start(agent());
    let record = world.record(id);
    assert_eq!(record.deadline_at, record.started_at.map(|at| at + HOUR));
    work_for(&mut world, id, 55 * MINUTE);
    assert_eq!(stopped_after(&mut world, id, 5 * MINUTE, Reason::Timeout), "It ran for 1h; timeoutMs is 1h.");
}

#[test]
fn heartbeats_are_not_progress() {
    let mut world = world();
    let id = world.start(agent());
    for _ in 0..19 {
        world.pass(30 * SECOND);
        world.act(id, |report| report.pulse += 1);
    }
    stopped_after(&mut world, id, 30 * SECOND, Reason::NoFirstProgress);
}

#[test]
fn raising_the_stale_clock_alone_is_not_undone_by_the_ttl() {
    let mut world = world();
    let id = world.start(with(agent(), Key::StaleTimeout, "45m"));
    world.progress(id);
    stopped_after(&mut world, id, 45 * MINUTE, Reason::Stale);
}

#[test]
fn a_ttl_that_is_set_runs_from_the_last_activity() {
    let mut world = world();
    let id = world.start(with(agent(), Key::TaskTtl, "6m"));
    work_for(&mut world, id, 20 * MINUTE);
    assert!(stopped_after(&mut world, id, 6 * MINUTE, Reason::Ttl).ends_with("taskTtlMs is 6m."));
}

#[test]
fn a_pending_agent_lives_while_the_one_ahead_makes_progress_and_thirty_minutes_more() {
    let mut config = Config::default();
    config.settings.limits.set(Key::DefaultConcurrency, Some(1));
    let mut world = World::new(config);
    let ahead = world.start(with(with(agent(), Key::Timeout, "off"), Key::StaleTimeout, "off"));
    let behind = world.start(agent());
    work_for(&mut world, ahead, 2 * HOUR);
    stopped_after(&mut world, behind, 30 * MINUTE, Reason::Ttl);
    assert_eq!(world.record(behind).started_at, None);
}

#[test]
fn a_quiet_command_has_no_clock_and_a_text_agent_only_the_hour() {
    let mut world = world();
    let command = world.start(TaskSpec::command(["make"]));
    let text = world
        .start(Work::Program { runner: Runner::Text, argv: vec!["llm".into()], prompt: "hi".into() }.into());
    stopped_after(&mut world, text, HOUR, Reason::Timeout);
    world.pass(2 * HOUR);
    assert_eq!(world.record(command).status, Status::Running);
}

#[test]
fn the_sync_clock_counts_the_queue_too_where_it_is_asked_for() {
    let mut config = Config::default();
    config.settings.limits.set(Key::MaxRunning, Some(1));
    let mut world = World::new(config);
    let ahead = world.start(TaskSpec::command(["make"]));
    let mut spec = agent();
    spec.limits.set(Key::SyncPollTimeout, Key::SyncPollTimeout.definition().default);
    let id = world.start(spec);
    world.pass(4 * MINUTE);
    world.exit(ahead, None);
    assert!(
        stopped_after(&mut world, id, 6 * MINUTE, Reason::SyncTimeout)
            .ends_with("10m; syncPollTimeoutMs is 10m.")
    );
}

#[test]
fn every_freeze_is_judged_between_half_a_minute_and_a_minute() {
    let freezes: [fn(&mut World, TaskId); 3] = [
        |world, id| {
            world.harm(world.running(id).unwrap(), |world, worker| world.worker(worker).frozen = true)
        },
        |world, id| world.act(id, |report| report.frozen = true),
        |world, id| world.act(id, |report| report.pulse += 1),
    ];
    for (freeze, after_heartbeat) in
        freezes.into_iter().flat_map(|freeze| (0..15).map(move |seconds| (freeze, seconds)))
    {
        let mut world = world();
        let id = world.start(agent());
        world.pass(after_heartbeat * SECOND + Duration::from_millis(999));
        freeze(&mut world, id);
        world.pass(30 * SECOND);
        assert_eq!(world.record(id).status, Status::Running);
        world.pass(29 * SECOND);
        assert_eq!(
            (world.record(id).status, world.record(id).reason),
            (Status::Failed, Some(Reason::SessionGone))
        );
    }
}

#[test]
fn a_stop_does_not_wait_a_minute_for_a_frozen_worker() {
    let mut world = world();
    let id = world.start(agent());
    world.harm(world.running(id).unwrap(), |world, worker| world.worker(worker).frozen = true);
    world.stop(id);
    world.pass(8 * SECOND);
    assert_eq!(
        (world.record(id).status, world.record(id).reason),
        (Status::Cancelled, Some(Reason::Stopped))
    );
}

#[test]
fn a_night_of_standing_still_is_not_counted_even_by_the_next_supervisor() {
    let mut world = world();
    let id = world.start(agent());
    work_for(&mut world, id, 50 * MINUTE);
    world.stand_still(8 * HOUR);
    world.pass(MINUTE);
    world.crash(Duration::ZERO);
    stopped_after(&mut world, id, 9 * MINUTE, Reason::Timeout);
}

#[test]
fn a_crash_of_the_supervisor_does_not_reset_the_stale_clock() {
    let mut world = world();
    let id = world.start(agent());
    world.progress(id);
    world.pass(20 * MINUTE);
    world.crash(Duration::ZERO);
    stopped_after(&mut world, id, 10 * MINUTE, Reason::Stale);
}

#[test]
fn a_task_that_ended_in_time_unheard_is_not_timed_out_by_the_next_supervisor() {
    let mut world = world();
    let id = world.start(with(agent(), Key::Timeout, "10s"));
    world.end(world.running(id).unwrap(), None);
    world.crash(30 * SECOND);
    world.settle();
    assert_eq!(world.record(id).status, Status::Completed);
}

#[test]
fn after_a_reboot_running_and_queued_tasks_are_lost_and_none_starts() {
    let mut config = Config::default();
    config.settings.limits.set(Key::MaxRunning, Some(1));
    let mut world = World::new(config);
    let ids = [world.start(agent()), world.start(agent())];
    world.reboot();
    world.settle();
    assert_eq!(ids.map(|id| world.record(id).reason), [Some(Reason::SupervisorLost); 2]);
    assert_eq!(world.record(ids[1]).started_at, None);
}

/// A world whose supervisor never leaves, with an ended agent that can be continued.
fn with_ended_agent() -> (World, TaskId) {
    let mut world = world();
    world.core.lifecycle.leaves_when_idle = false;
    let id = world.start(agent());
    world.act(id, |report| report.tally.checkpoint = Some("here".into()));
    world.exit(id, None);
    (world, id)
}

#[test]
fn an_ended_task_leaves_memory_at_once_and_the_store_after_seven_days() {
    let (mut world, id) = with_ended_agent();
    assert!(!world.core.has_tasks());
    world.pass(7 * DAY - SECOND);
    assert_eq!(world.record(id).status, Status::Completed);
    world.pass(2 * SECOND);
    let stop = world.stop(id);
    assert_eq!(world.clients[stop].refusal.as_ref().unwrap().code, Code::Expired);
    assert!(world.errand(None, Errand::Control(Control::Join { timeout: None })).given.is_empty());
}

#[test]
fn a_task_that_is_continued_just_before_it_expires_stays() {
    let (mut world, id) = with_ended_agent();
    world.pass(7 * DAY - SECOND);
    world.start(Work::Continue { task: id, prompt: "more".into() }.into());
    world.pass(MINUTE);
    assert_eq!((world.record(id).run, world.disk.rows.len()), (2, 2));
}

#[test]
fn the_supervisor_leaves_after_ten_idle_minutes_and_sleeps_until_then() {
    let mut world = world();
    let id = world.start(TaskSpec::command(["make"]));
    world.pass(HOUR);
    world.exit(id, None);
    world.pass(SECOND);
    assert_eq!(world.core.deadline(), Some(world.now.tick + (10 * MINUTE - SECOND)));
    world.pass(10 * MINUTE - 2 * SECOND);
    assert!(!world.has_exited);
    world.pass(SECOND);
    assert!(world.has_exited);
}

#[test]
fn a_parent_that_waits_for_a_busy_child_is_not_stale() {
    let mut world = world();
    let parent = world.start(with(agent(), Key::Timeout, "off"));
    world.progress(parent);
    let child = world.try_start(Some(parent), TaskSpec::command(["make"])).unwrap();
    work_for(&mut world, child, 2 * HOUR);
    stopped_after(&mut world, parent, 30 * MINUTE, Reason::Stale);
}

#[test]
fn a_fallback_that_is_silent_by_nature_gets_no_silence_clock() {
    let mut config = Config::default();
    let scripted = config.roles["scripted"].clone();
    config.roles.insert("text".into(), Role { runner: Some(Runner::Text), ..scripted.clone() });
    config.roles.insert("first".into(), Role { fallback: vec!["text".into()], ..scripted });
    let mut world = World::new(config);
    let id = world.start(TaskSpec::agent("first", "work"));
    world.exit(id, Some(Reason::RateLimited));
    stopped_after(&mut world, id, HOUR, Reason::Timeout);
}
