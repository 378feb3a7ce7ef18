//! The Rust client.

use std::time::Duration;

use subvisor_protocol::messages::Filter;
use subvisor_protocol::{Client, Code, Home, Reason, Scope, Session, Status, Step, TaskSpec};

use crate::harness::{BINARY, Rig, procs};

fn client(rig: &Rig) -> Client {
    Client::new(Home::locate(Some(rig.home.clone())).unwrap()).with_binary(BINARY)
}

#[tokio::test]
async fn the_client_starts_a_supervisor_and_runs_stops_and_lists_tasks() {
    let rig = Rig::new();
    let client = client(&rig);
    assert!(client.status().await.unwrap().is_none());

    let slow = client.start(TaskSpec::command(["sleep", "300"])).await.unwrap();
    let quick = client.run(TaskSpec::command(["echo", "hello"])).await.unwrap();
    assert_eq!(quick.result.unwrap().text, "hello\n");
    let stopped = client.stop(Some(vec![slow.task]), None).await.unwrap().all().await.unwrap();
    assert_eq!(stopped[0].record.reason, Some(Reason::Stopped));
    assert!(!stopped[0].record.pid.is_some_and(procs::is_alive));

    let listed = client.list(Filter { history: false, statuses: Vec::new() }).await.unwrap();
    assert_eq!(
        listed.iter().map(|record| record.status).collect::<Vec<_>>(),
        [Status::Cancelled, Status::Completed]
    );
    assert!(client.shutdown().await.unwrap());
}

#[tokio::test]
async fn calls_on_one_client_run_at_the_same_time() {
    let rig = Rig::new();
    let client = client(&rig);
    let slow = client.start(TaskSpec::agent("scripted", "hang")).await.unwrap();
    let (waited, stop) = tokio::join!(client.wait(slow), client.stop(None, None));
    assert_eq!(waited.unwrap().record.status, Status::Cancelled);
    assert_eq!(stop.unwrap().accepted().len(), 1);
}

#[tokio::test]
async fn results_that_are_dropped_unacknowledged_are_offered_again() {
    let rig = Rig::new();
    let client = client(&rig).in_session(Some("parent".parse().unwrap()));
    let run = client.start(TaskSpec::command(["true"])).await.unwrap();
    assert_eq!(client.join(None).await.unwrap().results[0].record.run_id(), run);
    let again = crate::harness::until("it is offered again", || {
        rig.json(&["join", "--session", "parent"])["results"].get(0).cloned()
    });
    assert_fields!(again, {"id": run.task, "run": 1});
    assert!(client.join(None).await.unwrap().results.is_empty());
}

#[tokio::test]
async fn the_longest_duration_is_a_timeout_or_grace_like_any_other() {
    let rig = Rig::new();
    let client = client(&rig).in_session(Some("parent".parse().unwrap()));
    let for_ever = Some(Duration::MAX);
    let run = client.start(TaskSpec::command(["sleep", "300"])).await.unwrap();
    rig.running(&run.task.to_string());
    let mut watch = client.stop(Some(vec![run.task]), for_ever).await.unwrap();
    let record = watch.next(for_ever, 1).await.unwrap().remove(0).record;
    assert_eq!(record.stopped_by, Some(Step::Term));
    assert_eq!(client.join(for_ever).await.unwrap().acknowledge().await.unwrap().len(), 1);
    let task = client.for_tool_calls(Duration::MAX).run(TaskSpec::command(["sleep", "0.1"])).await.unwrap();
    assert_eq!(task.record.status, Status::Completed);
}

#[tokio::test]
async fn refusals_are_typed() {
    let rig = Rig::new();
    let client = client(&rig);
    for (spec, code) in [
        (TaskSpec::agent("nobody", "hello"), Code::UnknownRole),
        (TaskSpec::command([""; 0]), Code::InvalidInput),
        (TaskSpec::command(["a\0b"]), Code::InvalidInput),
    ] {
        assert_eq!(client.start(spec).await.unwrap_err().code, code);
    }
}

#[tokio::test]
async fn a_turn_gives_each_result_once_and_dropping_it_cancels_the_rest() {
    let rig = Rig::new();
    let client = client(&rig);
    let mut session = Session::open(&client).await.unwrap();
    let turn = session.turn();
    let quick = turn.start(TaskSpec::command(["true"])).await.unwrap();
    let slow = turn.start(TaskSpec::command(["sleep", "300"])).await.unwrap();
    let lasting = TaskSpec { scope: Some(Scope::Session), ..TaskSpec::command(["sleep", "300"]) };
    let lasting = turn.start(lasting).await.unwrap();
    client.wait(quick).await.unwrap();
    assert_eq!(Vec::from_iter(turn.ready().await.unwrap().iter().map(|task| task.record.id)), [quick.task]);
    assert_eq!(turn.ready().await.unwrap(), []);
    drop(turn);

    let turn = session.turn();
    let next = turn.start(TaskSpec::command(["sleep", "0.1"])).await.unwrap();
    let joined = turn.join(None).await.unwrap();
    assert_eq!(
        Vec::from_iter(joined.iter().map(|task| (task.record.id, task.record.status))),
        [(next.task, Status::Completed)]
    );
    assert_eq!(turn.end().await.unwrap().turn, 2);
    assert_eq!(client.wait(slow).await.unwrap().record.reason, Some(Reason::TurnEnded));
    assert_eq!(client.show(lasting).await.unwrap().task.record.status, Status::Running);
    drop(session);
    assert_eq!(client.wait(lasting).await.unwrap().record.reason, Some(Reason::TurnEnded));
}
