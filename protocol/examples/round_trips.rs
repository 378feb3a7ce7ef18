//! For `scripts/bench`: runs `/bin/true`, or the role that it is given, on a held connection for each
//! line of stdin, and prints the seconds from start to result.

use std::time::Instant;

use subvisor_protocol::{Client, Error, Home, Status, TaskSpec};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Error> {
    let client = Client::new(Home::locate(None)?);
    let role = std::env::args().nth(1);
    let spec = role.map_or(TaskSpec::command(["/bin/true"]), |role| TaskSpec::agent(role, "go"));
    for _ in std::io::stdin().lines() {
        let began = Instant::now();
        let task = client.run(spec.clone()).await?;
        assert_eq!(task.record.status, Status::Completed);
        println!("{}", began.elapsed().as_secs_f64());
    }
    Ok(())
}
