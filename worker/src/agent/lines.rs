//! Splitting a stream into lines, in bounded memory.

pub(crate) const MAX_LINE_BYTES: usize = 16 << 20;

pub(crate) enum Line<'a> {
    Whole(&'a [u8]),
    /// It had this many bytes.
    TooLong(u64),
}

#[derive(Default)]
pub(crate) struct Lines {
    partial: Vec<u8>,
    /// The length so far of the unfinished line, also once it is too long to keep.
    length: u64,
}

impl Lines {
    pub(crate) fn push(&mut self, mut bytes: &[u8], mut each: impl FnMut(Line)) {
        while let Some(end) = memchr::memchr(b'\n', bytes) {
            if self.length == 0 && end <= MAX_LINE_BYTES {
                each(Line::Whole(&bytes[..end]));
            } else {
                self.keep(&bytes[..end]);
                let Self { partial, length } = std::mem::take(self);
                each(if length > MAX_LINE_BYTES as u64 {
                    Line::TooLong(length)
                } else {
                    Line::Whole(&partial)
                });
            }
            bytes = &bytes[end + 1..];
        }
        self.keep(bytes);
    }

    fn keep(&mut self, bytes: &[u8]) {
        self.length += bytes.len() as u64;
        if self.length > MAX_LINE_BYTES as u64 {
            self.partial = Vec::new();
        } else {
            self.partial.extend(bytes);
        }
    }
}
