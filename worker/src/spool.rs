//! The file that holds what tasks need in order to start later: their caller's world on the first
//! line, then a line for each task. It is the only place on disk with an environment in it.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use serde::de::DeserializeOwned;
use subvisor_protocol::job::{Launch, Source, SpoolId, Spooled};
use subvisor_protocol::{Home, World};

use crate::outcome::Refusal;

pub fn write<'a>(
    home: &Home,
    id: SpoolId,
    world: &World,
    launches: impl IntoIterator<Item = &'a Launch>,
) -> io::Result<Vec<Spooled>> {
    let mut file =
        BufWriter::new(File::options().write(true).create_new(true).mode(0o600).open(home.spool(id))?);
    let mut offset = 0;
    let mut append = |line: Vec<u8>, is_private: bool| {
        let place = Spooled { file: id, offset, private_bytes: is_private.then_some(line.len()) };
        offset += line.len() as u64 + 1;
        file.write_all(&line).and_then(|()| file.write_all(b"\n")).map(|()| place)
    };
    append(serde_json::to_vec(world)?, false)?;
    let has_variables = |launch: &Launch| {
        !launch.env.is_empty() || launch.programs.iter().any(|program| !program.env.is_empty())
    };
    let places = launches
        .into_iter()
        .map(|launch| append(serde_json::to_vec(launch)?, has_variables(launch)))
        .collect();
    file.flush().and(places)
}

/// Overwrites an ended task's own variables, in a file that other tasks still need.
pub fn blank(home: &Home, place: Spooled) -> io::Result<()> {
    let file = File::options().write(true).open(home.spool(place.file))?;
    file.write_all_at(&vec![b' '; place.private_bytes.unwrap_or(0)], place.offset)
}

pub(crate) fn parts<'a>(home: &Home, source: &'a Source) -> Result<Cow<'a, (World, Launch)>, Refusal> {
    let unreadable = |error| Refusal::cannot_start(format!("its file in the spool is unreadable: {error}"));
    match source {
        Source::Inline(parts) => Ok(Cow::Borrowed(parts)),
        Source::Spooled(place) => read(home, *place).map(Cow::Owned).map_err(unreadable),
    }
}

pub fn read(home: &Home, place: Spooled) -> io::Result<(World, Launch)> {
    fn line<T: DeserializeOwned>(file: &mut impl BufRead) -> io::Result<T> {
        let mut line = Vec::new();
        file.read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }
    let mut file = BufReader::new(File::open(home.spool(place.file))?);
    let world = line(&mut file)?;
    file.seek(SeekFrom::Start(place.offset))?;
    Ok((world, line(&mut file)?))
}
