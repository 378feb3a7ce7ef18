//! The running supervisor, and what it inherited from whoever started it.

use std::time::Duration;

use subvisor_protocol::os::{self, lock};
use subvisor_protocol::{Client, Code};
use subvisor_worker::os::Confinement;

use super::Level::{Problem, Warning};
use super::{Finding, ok};

const PATIENCE: Duration = Duration::from_secs(3);
const START_AFRESH: &str =
    "once its tasks have ended, run `subvisor shutdown`; then start it from a plain shell, or as a service";

pub async fn examine(client: &Client) -> Vec<Finding> {
    let (home, log) = (client.home(), client.home().supervisor_log());
    let holder = lock::holder(&home.supervisor_lock()).or(lock::holder(&home.keeper_lock())).unwrap_or(0);
    let status = match tokio::time::timeout(PATIENCE, client.status()).await {
        Ok(Ok(Some(status))) => status,
        Ok(Ok(None)) => return vec![ok("none runs; the first call that needs one starts it")],
        Ok(Err(error)) if error.code == Code::VersionMismatch => {
            return vec![Problem.finding(error, START_AFRESH)];
        }
        Ok(Err(error)) => return vec![Problem.finding(error, format!("see {}", log.display()))],
        Err(_) => {
            let remedy = format!(
                "if it is stopped, run `kill -CONT {holder}`; else `kill -9 {holder}`, which its tasks survive"
            );
            return vec![Problem.finding(format!("pid {holder} does not answer"), remedy)];
        }
    };
    let mut findings = vec![ok(format!("version {} runs as pid {}", status.version, status.pid))];
    if let Some(binary) =
        os::executable(status.pid).filter(|binary| Some(binary) != os::executable(os::own_pid()).as_ref())
    {
        let message = format!("it runs {}, which is not this binary", binary.display());
        findings
            .push(Warning.finding(message, "`subvisor restart` moves it to this one, and keeps its tasks"));
    }
    if let Ok(Ok(Some(metrics))) = tokio::time::timeout(PATIENCE, client.metrics()).await
        && metrics.is_storage_failing
    {
        findings.push(
            Problem.finding("it cannot write its store, so no task starts", format!("see {}", log.display())),
        );
    }
    let restrictions = Confinement::of(status.pid).beyond(&Confinement::of(os::own_pid()));
    findings.extend(restrictions.iter().map(|what| {
        Warning.finding(format!("unlike this shell it {what}, and its tasks inherit that"), START_AFRESH)
    }));
    findings
}
