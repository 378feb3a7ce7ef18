//! Starts two commands, waits for one and stops the other. It needs `subvisor` on the `PATH`:
//!
//!     cargo run --example run_task

use subvisor_protocol::{Client, Error, Home, TaskSpec};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let client = Client::new(Home::locate(None)?);

    let slow = client.start(TaskSpec::command(["sleep", "300"])).await?;
    let quick = client.run(TaskSpec::command(["uname", "-s"])).await?;
    print!("{} {}: {}", quick.record.id, quick.record.status, quick.result.unwrap_or_default().text);

    for stopped in client.stop(Some(vec![slow.task]), None).await?.all().await? {
        let record = stopped.record;
        println!("{} {}: {}", record.id, record.status, record.message.unwrap_or_default());
    }
    Ok(())
}
