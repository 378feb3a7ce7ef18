//! One task for each worker's connection: orders out, notices in.

use std::os::fd::OwnedFd;

use subvisor_protocol::job::{Notice, Order, WorkerId};
use subvisor_protocol::wire::{Broken, Wire};
use subvisor_worker::crash_point;
use tokio::sync::mpsc;

use super::Handle;
use super::inbox::Message;
use crate::core::Input;

pub type Orders = mpsc::UnboundedSender<(Order, Vec<OwnedFd>)>;

/// Runs until the link breaks or the driver drops it. The core gets `arrival` once orders can be given.
pub async fn serve_worker(handle: Handle, mut wire: Wire, worker: WorkerId, arrival: Input) {
    let (orders, mut given) = mpsc::unbounded_channel();
    handle.send(Message::Linked(worker, orders));
    handle.input(arrival);
    let broken = loop {
        tokio::select! {
            order = given.recv() => {
                let Some((order, fds)) = order else { return };
                // Where this fails, the worker's last words may still be there to read.
                let _ = wire.send(&order, &fds).await;
                crash_point!("after-sending-job" if matches!(order, Order::Prepare(_)));
                crash_point!("after-sending-go" if matches!(order, Order::Go));
                crash_point!("after-sending-stop" if matches!(order, Order::Stop { .. }));
                crash_point!("after-sending-release" if matches!(order, Order::Release));
            }
            notice = wire.receive() => match notice {
                Ok(Notice::Report(report)) => handle.input(Input::Report(worker, report)),
                Ok(Notice::Ended(ending)) => handle.input(Input::Ended(worker, ending)),
                Ok(Notice::Hello(..)) => {}
                Err(broken) => break broken,
            },
        }
    };
    if let Broken::Protocol(error) = broken {
        tracing::warn!(worker = worker.process.pid, %error, "dropped a worker's link");
    }
    drop(given);
    handle.send(Message::Unlinked(worker));
}
