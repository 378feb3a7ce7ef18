//! A result counts as delivered once its reply is written out, and not if the call was cancelled or
//! stdin ended first.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rmcp::RoleServer;
use rmcp::model::{JsonRpcMessage, RequestId};
use rmcp::service::{RequestContext, RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use subvisor_protocol::{Delivery, Watch};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::input::Input;

/// Dropping it offers its results again.
pub enum Receipt {
    Watched(Watch),
    Joined(Delivery),
}

#[derive(Clone, Default)]
pub struct Receipts(Arc<Mutex<HashMap<RequestId, Receipt>>>);

impl Receipts {
    pub fn hold(&self, request: &RequestContext<RoleServer>, receipt: Receipt) {
        let _ = self.0.lock().map(|mut held| held.insert(request.id.clone(), receipt));
        let (receipts, id, over) = (self.clone(), request.id.clone(), request.ct.clone());
        // The token also fires for a request that was answered, whose receipt is gone by then.
        tokio::spawn(async move {
            over.cancelled().await;
            receipts.take(&id);
        });
    }

    fn take(&self, id: &RequestId) -> Option<Receipt> {
        self.0.lock().ok()?.remove(id)
    }
}

pub struct Acknowledging<T> {
    /// Only written to.
    pub transport: T,
    pub inputs: mpsc::Receiver<Input>,
    pub receipts: Receipts,
    /// Kept here, as `receive` may be dropped at any moment.
    pub refusing: Option<JoinHandle<()>>,
}

impl<T: Transport<RoleServer>> Transport<RoleServer> for Acknowledging<T> {
    type Error = T::Error;

    fn send(
        &mut self,
        message: TxJsonRpcMessage<RoleServer>,
    ) -> impl Future<Output = Result<(), T::Error>> + Send + 'static {
        let receipt =
            if let JsonRpcMessage::Response(reply) = &message { self.receipts.take(&reply.id) } else { None };
        // A host closes stdin to shut the server down, and may read no more.
        let receipt = receipt.filter(|_| !self.inputs.is_closed());
        let written = self.transport.send(message);
        async move {
            written.await?;
            // Where this fails the result is offered again, which is the lesser harm.
            let _ = match receipt {
                Some(Receipt::Watched(mut watch)) => watch.acknowledge().await,
                Some(Receipt::Joined(delivery)) => delivery.acknowledge().await.map(drop),
                None => Ok(()),
            };
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleServer>> {
        loop {
            if let Some(refusing) = &mut self.refusing {
                let _ = refusing.await;
                self.refusing = None;
            }
            let written = match self.inputs.recv().await? {
                Input::Message(message) => return Some(message),
                Input::Refusal(reply) => self.transport.send(reply),
            };
            self.refusing = Some(tokio::spawn(async { drop(written.await) }));
        }
    }

    fn close(&mut self) -> impl Future<Output = Result<(), T::Error>> + Send {
        self.transport.close()
    }
}
