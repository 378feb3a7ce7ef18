//! What may keep tasks from running as they should, each with its remedy.

mod agents;
mod machine;
mod supervisor;

use std::fmt::Display;

use serde::Serialize;
use subvisor_protocol::Client;

use crate::config::Config;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Level {
    Ok,
    /// Something optional is not there.
    Note,
    Warning,
    Problem,
}

#[derive(Serialize)]
pub struct Finding {
    pub topic: &'static str,
    pub level: Level,
    pub message: String,
    pub remedy: Option<String>,
}

fn ok(message: impl Display) -> Finding {
    Finding { topic: "", level: Level::Ok, message: message.to_string(), remedy: None }
}

impl Level {
    fn finding(self, message: impl Display, remedy: impl Display) -> Finding {
        Finding { level: self, remedy: Some(remedy.to_string()), ..ok(message) }
    }
}

pub async fn examine(client: &Client) -> Vec<Finding> {
    let path = client.home().config();
    let loaded = Config::load(path);
    let of_config = match &loaded {
        Ok(_) if path.exists() => ok(format!("{} is valid", path.display())),
        Ok(_) => ok(format!("there is no {}, so the defaults hold", path.display())),
        Err(error) => Level::Problem.finding(error, "mend it; until then no task starts"),
    };
    let topics = [
        ("config", vec![of_config]),
        ("home", machine::home(client.home())),
        ("kernel", machine::kernel()),
        ("supervisor", supervisor::examine(client).await),
        ("agents", agents::roles(&loaded.unwrap_or_default()).await),
        ("hosts", agents::hosts()),
    ];
    topics
        .into_iter()
        .flat_map(|(topic, findings)| findings.into_iter().map(move |finding| Finding { topic, ..finding }))
        .collect()
}
