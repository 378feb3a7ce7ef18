//! The 13 bytes that open a connection, in each direction. Their shape never changes, so any two
//! versions can tell each other apart, and any version can shut any other down.

use crate::{Code, Result};

/// Goes up with every change to the shape of a frame.
pub const PROTOCOL_VERSION: u32 = 3;
pub const GREETING_BYTES: usize = 13;
const MAGIC: &[u8; 8] = b"SUBVISOR";

/// Who is speaking, or what for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Intent {
    Client = b'c',
    /// A worker that lost its link.
    Worker = b'w',
    /// Stop every task and exit. Honoured whatever the version.
    Shutdown = b'x',
    /// The supervisor's answer.
    Welcome = b'+',
    /// The supervisor's answer to a shutdown from inside a task.
    Refused = b'-',
}

#[derive(Clone, Copy, Debug)]
pub struct Greeting {
    pub version: u32,
    pub intent: Intent,
}

impl Intent {
    pub fn greeting(self) -> [u8; GREETING_BYTES] {
        let mut bytes = [self as u8; GREETING_BYTES];
        bytes[..8].copy_from_slice(MAGIC);
        bytes[8..12].copy_from_slice(&PROTOCOL_VERSION.to_le_bytes());
        bytes
    }
}

impl Greeting {
    pub fn parse(bytes: [u8; GREETING_BYTES]) -> Result<Self> {
        let [magic @ .., a, b, c, d, intent] = bytes;
        match Intent::from_repr(intent) {
            Some(intent) if magic == *MAGIC => Ok(Self { version: u32::from_le_bytes([a, b, c, d]), intent }),
            _ => Err(Code::Unavailable.because("the other end of the socket is not subvisor")),
        }
    }

    pub fn check_version(self) -> Result<()> {
        if self.version == PROTOCOL_VERSION {
            return Ok(());
        }
        Err(Code::VersionMismatch.because(format!(
            "the supervisor speaks protocol version {} and this client version {PROTOCOL_VERSION}; \
             use its binary, or run `subvisor shutdown`, which stops its tasks",
            self.version
        )))
    }
}
