//! A stream in a file of bounded size.
//!
//! Up to its cap the file is the plain stream. Past that, its first half stays, its second half is
//! a ring with the latest bytes, and two little-endian `u64` follow: the length of the stream that
//! is written, and the length that is being written. A reader takes no lock. It checks afterwards
//! that the ring has not come round.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// Where in the file each byte of the stream goes.
#[derive(Clone, Copy)]
struct Layout {
    cap: u64,
}

impl Layout {
    fn head(self) -> u64 {
        self.cap / 2
    }

    fn ring(self) -> u64 {
        self.cap - self.head()
    }

    /// The place of the stream's byte `offset`, and how many follow it without a turn of the ring.
    fn place(self, offset: u64) -> (u64, usize) {
        let at = offset.checked_sub(self.head()).map_or(offset, |past| self.head() + past % self.ring());
        (at, (self.cap - at) as usize)
    }
}

/// A stream has `..head_end` and `tail_start..total`. What lies between was dropped.
#[derive(Clone, Copy, Debug, Default)]
pub struct Extent {
    pub head_end: u64,
    pub tail_start: u64,
    pub total: u64,
}

impl Extent {
    pub fn dropped(self) -> u64 {
        self.tail_start - self.head_end
    }
}

pub(super) struct LogWriter {
    path: PathBuf,
    layout: Layout,
    /// Made on the first byte, as most tasks leave some stream empty.
    file: Option<File>,
    written: u64,
    /// Bytes since a write failed. They are counted, and the task goes on.
    lost: u64,
    pub failure: Option<io::Error>,
}

impl LogWriter {
    pub(super) fn new(path: PathBuf, cap: u64, resume: bool) -> Self {
        let earlier = || LogReader::open(&path, cap).ok()??.extent().ok();
        let written = resume.then(earlier).flatten().unwrap_or_default().total;
        Self { path, layout: Layout { cap }, file: None, written, lost: 0, failure: None }
    }

    pub(super) fn total(&self) -> u64 {
        self.written + self.lost
    }

    pub(super) fn kept(&self) -> u64 {
        self.written.min(self.layout.cap)
    }

    pub(super) fn write(&mut self, bytes: &[u8]) {
        if self.lost == 0 && !bytes.is_empty() {
            match self.append(bytes) {
                Ok(()) => return self.written += bytes.len() as u64,
                Err(error) => self.failure = Some(error),
            }
        }
        self.lost += bytes.len() as u64;
    }

    fn append(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(
                File::options().write(true).create(true).truncate(self.written == 0).open(&self.path)?,
            ),
        };
        let (layout, end) = (self.layout, self.written + bytes.len() as u64);
        let mark = |done: u64| match end > layout.cap {
            true => file.write_all_at([done.to_le_bytes(), end.to_le_bytes()].as_flattened(), layout.cap),
            false => Ok(()),
        };
        mark(self.written)?;
        while !bytes.is_empty() {
            let offset = end - bytes.len() as u64;
            let overwritten = end.saturating_sub(layout.ring()).saturating_sub(offset) as usize;
            if offset >= layout.head() && overwritten > 0 {
                bytes = &bytes[overwritten..];
                continue;
            }
            let (at, room) = layout.place(offset);
            let (now, later) = bytes.split_at(room.min(bytes.len()));
            file.write_all_at(now, at)?;
            bytes = later;
        }
        mark(end)
    }
}

pub struct LogReader {
    file: File,
    layout: Layout,
}

impl LogReader {
    /// `None` for a stream that is empty, or whose log was removed.
    pub fn open(path: &Path, cap: u64) -> io::Result<Option<Self>> {
        match File::open(path) {
            Ok(file) => Ok(Some(Self { file, layout: Layout { cap } })),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn extent(&self) -> io::Result<Extent> {
        let length = self.file.metadata()?.len();
        let mut marks = [[0; 8]; 2];
        if length < self.layout.cap + size_of_val(&marks) as u64 {
            let total = length.min(self.layout.cap);
            return Ok(Extent { head_end: total, tail_start: total, total });
        }
        self.file.read_exact_at(marks.as_flattened_mut(), self.layout.cap)?;
        let [total, reserved] = marks.map(u64::from_le_bytes);
        let head_end = self.layout.head().min(total);
        Ok(Extent {
            head_end,
            tail_start: reserved.saturating_sub(self.layout.ring()).clamp(head_end, total),
            total,
        })
    }

    /// Up to `max` unbroken bytes from `offset`, or from the tail's start where `offset` was dropped.
    /// Gives where they begin, the bytes, and the extent.
    pub fn read(&self, offset: u64, max: u64) -> io::Result<(u64, Vec<u8>, Extent)> {
        let extent = self.extent()?;
        let (start, limit) = match offset < extent.head_end {
            true if extent.dropped() > 0 => (offset, extent.head_end),
            true => (offset, extent.total),
            false => (offset.clamp(extent.tail_start, extent.total), extent.total),
        };
        let mut bytes = vec![0; max.min(limit - start) as usize];
        let mut filled = 0;
        while filled < bytes.len() {
            let (at, room) = self.layout.place(start + filled as u64);
            let end = bytes.len().min(filled + room);
            self.file.read_exact_at(&mut bytes[filled..end], at)?;
            filled = end;
        }
        let after = self.extent()?;
        if after.dropped() == 0 || start >= after.tail_start {
            return Ok((start, bytes, extent));
        }
        if start < after.head_end {
            bytes.truncate((after.head_end - start) as usize);
            return Ok((start, bytes, after));
        }
        bytes.drain(..bytes.len().min((after.tail_start - start) as usize));
        Ok((after.tail_start, bytes, after))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::output::seeded())]

        #[test]
        fn a_log_gives_back_exactly_its_head_and_its_tail(
            cap in 1u64..200,
            chunks in prop::collection::vec(prop::collection::vec(any::<u8>(), 1..300), 1..8),
            page in 1u64..100,
        ) {
            let folder = tempfile::tempdir()?;
            let path = folder.path().join("log");
            // A new writer for each chunk, as after a retry.
            chunks.iter().for_each(|chunk| LogWriter::new(path.clone(), cap, true).write(chunk));
            let whole = chunks.concat();

            let reader = LogReader::open(&path, cap)?.unwrap();
            let (mut offset, mut kept) = (0, 0);
            while offset < whole.len() as u64 {
                let (start, bytes, extent) = reader.read(offset, page)?;
                prop_assert_eq!(extent.total, whole.len() as u64);
                prop_assert_eq!(&bytes[..], &whole[start as usize..][..bytes.len()]);
                kept += bytes.len() as u64;
                offset = start + bytes.len() as u64;
            }
            prop_assert_eq!(kept, cap.min(whole.len() as u64));
            prop_assert!(path.metadata()?.len() <= cap + 16);
        }
    }
}
