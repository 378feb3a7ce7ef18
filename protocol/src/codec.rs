//! Frames: a little-endian `u32` length, then that many bytes of bincode. Only this file knows bincode.

use bincode::config::{Config, standard};
use bincode::de::read::{Reader, SliceReader};
use bincode::de::{BorrowDecode, Decoder as _, DecoderImpl};
use bincode::error::DecodeError;
use bincode::serde::BorrowCompat;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::units::show_size;
use crate::{Code, Error, Result};

pub const MAX_FRAME_BYTES: usize = 64 << 20;
const HEADER_BYTES: usize = 4;
/// bincode counts what it decodes, at up to 16 bytes for a one-byte number.
const COUNTED_PER_BYTE: usize = 16;
const DECODE_LIMIT: usize = 4 * MAX_FRAME_BYTES;
/// A buffer that grew for a large frame is not kept for small ones.
const KEPT_CAPACITY: usize = 64 << 10;

fn config() -> impl Config {
    standard().with_limit::<DECODE_LIMIT>()
}

fn too_large(bytes: usize) -> Error {
    Code::TooLarge.because(format!(
        "a message of {} is over the limit of {}; pass large data as a file",
        show_size(bytes as u64),
        show_size(MAX_FRAME_BYTES as u64)
    ))
}

pub fn encode(message: &impl Serialize) -> Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(512);
    frame.extend([0; HEADER_BYTES]);
    let length = bincode::serde::encode_into_std_write(message, &mut frame, config())
        .map_err(|error| Code::InvalidInput.because(format!("cannot encode a message: {error}")))?;
    if length > MAX_FRAME_BYTES {
        return Err(too_large(length));
    }
    frame[..HEADER_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(frame)
}

fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, DecodeError> {
    let mut decoder = DecoderImpl::new(SliceReader::new(body), config(), ());
    // bincode reserves a string's declared length up to its limit, which is fixed. Using up the part
    // that this frame cannot need keeps a small frame from reserving much.
    decoder.claim_bytes_read(DECODE_LIMIT.saturating_sub(COUNTED_PER_BYTE * body.len()))?;
    let BorrowCompat(message) = BorrowDecode::borrow_decode(&mut decoder)?;
    match decoder.reader().peek_read(1) {
        Some(_) => Err(DecodeError::Other("bytes after the message")),
        None => Ok(message),
    }
}

/// Turns a byte stream into messages. It holds only bytes that arrived, whatever length was declared.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    start: usize,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.buffer.drain(..std::mem::take(&mut self.start));
        self.buffer.extend_from_slice(bytes);
    }

    pub fn buffered(&self) -> usize {
        self.buffer.len() - self.start
    }

    /// The next `N` bytes, outside any frame.
    pub fn raw<const N: usize>(&mut self) -> Option<[u8; N]> {
        let bytes = *self.buffer[self.start..].first_chunk()?;
        self.consume(N);
        Some(bytes)
    }

    /// The next message, once all of it is here. After an error the stream is beyond repair.
    pub fn message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let Some((header, rest)) = self.buffer[self.start..].split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(too_large(length));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        let message =
            decode(body).map_err(|why| Code::InvalidInput.because(format!("malformed frame: {why}")))?;
        self.consume(HEADER_BYTES + length);
        Ok(Some(message))
    }

    fn consume(&mut self, bytes: usize) {
        self.start += bytes;
        if self.buffered() == 0 && self.buffer.capacity() > KEPT_CAPACITY {
            *self = Self::default();
        }
    }
}
