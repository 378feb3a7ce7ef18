//! What the host writes, as messages. rmcp's own reader passes over a request that it cannot parse,
//! or refuses it without its id, which leaves the host waiting for as long as it allows.

use std::fmt;
use std::io;

use rmcp::model::RequestId;
use rmcp::service::{RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::{ErrorData, RoleServer};
use serde::Deserializer as _;
use serde::de::{IgnoredAny, MapAccess, Visitor};
use subvisor_protocol::messages::MAX_INPUT_BYTES;
use subvisor_protocol::units::show_size;
use subvisor_worker::runner::mend_json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::sync::mpsc;

/// Escapes can double a prompt.
const MAX_LINE_BYTES: u64 = 2 * MAX_INPUT_BYTES as u64;

pub enum Input {
    Message(RxJsonRpcMessage<RoleServer>),
    /// The reply to a line that is no message.
    Refusal(TxJsonRpcMessage<RoleServer>),
}

pub fn read(stream: impl AsyncRead + Unpin + Send + 'static) -> mpsc::Receiver<Input> {
    let (sender, inputs) = mpsc::channel(1);
    tokio::spawn(read_lines(BufReader::with_capacity(64 << 10, stream), sender));
    inputs
}

async fn read_lines(
    mut stream: BufReader<impl AsyncRead + Unpin>,
    inputs: mpsc::Sender<Input>,
) -> io::Result<()> {
    let mut begins_line = true;
    while let Ok(slot) = inputs.reserve().await {
        let mut piece = Vec::new();
        let length = (&mut stream).take(MAX_LINE_BYTES).read_until(b'\n', &mut piece).await? as u64;
        if length == 0 {
            break;
        }
        let ends_line = length < MAX_LINE_BYTES || piece.ends_with(b"\n");
        if std::mem::replace(&mut begins_line, ends_line)
            && let Some(input) = parse(&String::from_utf8_lossy(&piece), ends_line)
        {
            slot.send(input);
        }
    }
    Ok(())
}

fn parse(line: &str, is_whole: bool) -> Option<Input> {
    let line = mend_json(line.trim_start_matches('\u{feff}').trim());
    let error = match is_whole.then(|| serde_json::from_str(&line)) {
        Some(Ok(message)) => return Some(Input::Message(message)),
        Some(Err(_)) if line.is_empty() => return None,
        Some(Err(error)) if error.is_data() => ErrorData::invalid_request(
            "a request is one object, with `jsonrpc`, `id`, `method` and an object of `params`",
            None,
        ),
        Some(Err(error)) => ErrorData::parse_error(format!("the line cannot be read as JSON: {error}"), None),
        None => ErrorData::invalid_request(format!("the line is over {}", show_size(MAX_LINE_BYTES)), None),
    };
    let mut envelope = Envelope::default();
    let is_object = serde_json::Deserializer::from_str(&line).deserialize_map(&mut envelope).is_ok();
    let is_notification = is_object && envelope.has_method && envelope.id.is_none();
    (!is_notification).then(|| Input::Refusal(TxJsonRpcMessage::<RoleServer>::error(error, envelope.id)))
}

/// What a line says of itself up to its first fault. A number out of range is none here, as it is skipped.
#[derive(Default)]
struct Envelope {
    id: Option<RequestId>,
    has_method: bool,
}

impl<'de> Visitor<'de> for &mut Envelope {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
        while let Some(name) = members.next_key::<String>()? {
            self.has_method |= name == "method";
            match name.as_str() {
                "id" => self.id = Some(members.next_value()?),
                _ => _ = members.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}
