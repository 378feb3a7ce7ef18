//! What the host writes, made fit to parse. A request that does not parse gets no reply, so one
//! broken character would leave the host waiting for as long as it allows.

use std::io;

use subvisor_protocol::messages::MAX_INPUT_BYTES;
use subvisor_worker::runner::mend_json;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream};

/// Escapes can double a prompt.
pub const MAX_LINE_BYTES: usize = 2 * MAX_INPUT_BYTES;

pub fn mended(input: impl AsyncRead + Unpin + Send + 'static) -> DuplexStream {
    let (mended, output) = tokio::io::duplex(64 << 10);
    tokio::spawn(copy(BufReader::new(input), output));
    mended
}

/// A line that is too long passes in pieces, for the transport to refuse.
async fn copy(mut input: BufReader<impl AsyncRead + Unpin>, mut output: DuplexStream) -> io::Result<()> {
    loop {
        let mut line = Vec::new();
        if (&mut input).take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line).await? == 0 {
            return Ok(());
        }
        output.write_all(mend_json(&String::from_utf8_lossy(&line)).as_bytes()).await?;
    }
}
