//! The part of an agent loop that deals with subagents. It needs `subvisor` on the `PATH`:
//!
//!     cargo run --example agent_loop

use subvisor_protocol::{Client, Error, Home, Session, TaskSpec, label};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let mut session = Session::open(&Client::new(Home::locate(None)?)).await?;

    let turn = session.turn();
    turn.start(TaskSpec::agent("scripted", "answer The parser is fine.")).await?;
    turn.start(TaskSpec::agent("scripted", "sleep 300ms; answer The lexer drops a token.")).await?;
    // Between two requests to the model, add what has come to its context.
    for task in turn.ready().await? {
        println!("{}", label::for_model(&task));
    }
    // Before its final answer, wait for the rest.
    for task in turn.join(None).await? {
        println!("{}", label::for_model(&task));
    }
    turn.end().await?;

    // The user interrupts the next turn. Dropping it cancels its subagent.
    let turn = session.turn();
    let (run, client) = (turn.start(TaskSpec::agent("scripted", "sleep 1h")).await?, turn.client().clone());
    drop(turn);
    println!("{} {}", run.task, client.wait(run).await?.record.status);
    Ok(())
}
