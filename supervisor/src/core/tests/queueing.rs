//! Orders of events that real processes seldom produce, and the pace of retries.

use std::time::Duration;

use subvisor_protocol::job::{Ending, Report};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::Control;
use subvisor_protocol::{Reason, Status, TaskSpec};

use super::SECOND;
use super::clients::Errand;
use super::world::World;
use crate::config::{Config, Role};
use crate::core::Input;

fn agent() -> TaskSpec {
    TaskSpec::agent("scripted", "work")
}

#[test]
fn a_task_that_is_stopped_at_any_step_of_its_start_ends_and_lets_the_next_one_in() {
    for steps_before_stop in 0..12 {
        let mut config = Config::default();
        config.settings.limits.set(Key::MaxRunning, Some(1));
        let mut world = World::new(config);
        let [first, second, third] = [(); 3].map(|()| world.start(TaskSpec::command(["job"])));
        world.end(world.running(first).unwrap(), None);
        for _ in 0..steps_before_stop {
            world.steps().first().into_iter().for_each(|&step| world.take(step));
        }
        let stop = world.client(
            None,
            None,
            Errand::Control(Control::Stop { targets: Some(vec![second]), grace: Some(Duration::ZERO) }),
        );
        world.client_acts(stop);
        world.settle();
        assert_eq!([second, third].map(|id| world.record(id).status), [Status::Cancelled, Status::Running]);
    }
}

#[test]
fn retries_back_off_and_their_whole_pool_waits_with_them() {
    let mut world = World::new(Config::default());
    let id = world.start(agent());
    for (attempt, delay) in [(2, SECOND), (3, 2 * SECOND)] {
        world.exit(id, Some(Reason::RateLimited));
        let (same_pool, command) = (world.start(agent()), world.start(TaskSpec::command(["job"])));
        world.pass(delay - Duration::from_millis(1));
        assert_eq!(
            [id, same_pool, command].map(|id| world.record(id).status),
            [Status::Pending, Status::Pending, Status::Running]
        );
        world.pass(Duration::from_millis(1));
        assert_eq!([id, same_pool].map(|id| world.record(id).status), [Status::Running; 2]);
        assert_eq!(world.record(id).attempt, attempt);
    }
    world.exit(id, Some(Reason::RateLimited));
    assert_eq!(world.record(id).message.unwrap(), "It failed; that was attempt 3, and maxRetries is 2.");
}

#[test]
fn what_the_first_attempt_says_late_does_not_touch_its_fallback() {
    let mut config = Config::default();
    config.roles.insert(
        "first".into(),
        Role { fallback: vec!["scripted".into()], ..config.roles["scripted"].clone() },
    );
    let mut world = World::new(config);
    let id = world.start(TaskSpec::agent("first", "work"));
    let of = world.entry(id.into()).map(|first| first.attempt_id());
    world.exit(id, Some(Reason::RateLimited));

    let (worker, report) = (world.running(id).unwrap(), Report { of, ..Report::default() });
    let verdict = Some(Reason::ToolLoop.because("Late."));
    world.feed(Input::Report(worker, Report { verdict, ..report.clone() }.into()));
    world.feed(Input::Ended(worker, Ending { report, ..Ending::default() }.into()));
    world.settle();
    let record = world.record(id);
    assert_eq!(
        (record.status, record.attempt, record.role.as_deref()),
        (Status::Running, 2, Some("scripted"))
    );
}

#[test]
fn stop_reports_a_task_that_expired_before_its_caller_could_read() {
    let mut config = Config::default();
    config.settings.limits.set(Key::Retention, Some(1));
    let mut world = World::new(config);
    let id = world.start(TaskSpec::command(["job"]));
    let stop =
        world.client(None, None, Errand::Control(Control::Stop { targets: Some(vec![id]), grace: None }));
    world.client_acts(stop);
    // A client that is done takes no step, which here stands for a slow one.
    world.clients[stop].is_done = true;
    world.pass(60 * SECOND);
    world.clients[stop].is_done = false;
    world.pass(SECOND);
    assert_eq!(world.clients[stop].given[0].record.reason, Some(Reason::Stopped));
    assert!(world.disk.rows.is_empty());
}

#[test]
fn parents_that_fill_every_slot_still_get_one_child_each() {
    let mut config = Config::default();
    config.settings.limits =
        [(Key::MaxRunning, Some(1)), (Key::DefaultConcurrency, Some(1))].into_iter().collect();
    let mut world = World::new(config);
    let parent = world.start(agent());
    let [first, second] = [(); 2].map(|()| world.try_start(Some(parent), agent()).unwrap());
    assert_eq!([first, second].map(|id| world.record(id).status), [Status::Running, Status::Pending]);
    world.exit(first, None);
    assert_eq!(world.record(second).status, Status::Running);
}
