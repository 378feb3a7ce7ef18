//! What a sandboxed CLI is given in place of its own folder. Each writes its state beside the settings
//! and hooks that its next run executes, and Landlock cannot allow a folder but for some of its entries.
//! So it gets a folder for this attempt alone, with links through which it can only read the user's.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};

use super::shared::Conversation;
use super::{Brief, Invocation};

#[derive(Default)]
pub(super) struct StandIn<'a> {
    /// The variable that gives it to the CLI.
    pub variable: &'a str,
    /// The user's folder.
    pub original: Option<PathBuf>,
    /// Folders in it that the CLI writes in, which get the same treatment. Outermost first.
    pub opened: &'a [&'a str],
    /// Entries that the CLI makes anew. A `*` at the start stands for any name that holds the rest.
    pub private: &'a [&'a str],
    /// The entry that leads to the task's conversation, which outlasts the run.
    pub conversation: Option<&'a str>,
    /// A file that the CLI rewrites as it goes.
    pub copied: Option<PathBuf>,
}

impl StandIn<'_> {
    /// Makes it, names it to the program, and returns where it is.
    pub(super) fn give(&self, brief: &Brief, call: &mut Invocation) -> Result<PathBuf, String> {
        let conversation = brief.home.conversation(brief.id.run.task);
        let is_empty = fs::read_dir(conversation).is_ok_and(|mut entries| entries.next().is_none());
        if is_empty && brief.id.run.run > 1 && Conversation::resumed_if_begun(brief).id.is_some() {
            return Err("its conversation was not begun in a sandbox, or was removed for maxStoreBytes; start a new task".into());
        }
        let scratch = brief.home.scratch(brief.id.run);
        let path = scratch.join(format!(".{}.{}", self.variable, brief.id.attempt));
        // Made out of the task's reach, where nothing of an earlier attempt can swap a folder for a link.
        let draft = scratch.with_extension("draft");
        let made = self.make(brief, &draft).and_then(|()| fs::rename(&draft, &path));
        if let Err(error) = made {
            let _ = fs::remove_dir_all(&draft);
            return Err(format!("cannot make {}: {error}", path.display()));
        }
        call.env.insert(self.variable.into(), path.clone().into());
        Ok(path)
    }

    fn make(&self, brief: &Brief, draft: &Path) -> io::Result<()> {
        let folders = || [""].iter().chain(self.opened);
        folders().try_for_each(|folder| fs::create_dir(draft.join(folder)))?;
        if let Some(entry) = self.conversation {
            symlink(brief.home.conversation(brief.id.run.task), draft.join(entry))?;
        }
        if let Some(file) = &self.copied {
            copy(file, &draft.join(file.file_name().unwrap_or_default()))?;
        }
        let Some(original) = &self.original else { return Ok(()) };
        for folder in folders() {
            for entry in fs::read_dir(original.join(folder)).into_iter().flatten().flatten() {
                let name = Path::new(folder).join(entry.file_name());
                if !self.is_private(&name.to_string_lossy()) && draft.join(&name).symlink_metadata().is_err()
                {
                    symlink(entry.path(), draft.join(name))?;
                }
            }
        }
        Ok(())
    }

    fn is_private(&self, name: &str) -> bool {
        self.private.iter().any(|own| own.strip_prefix('*').map_or(name == *own, |part| name.contains(part)))
    }
}

/// Neither a link, which may lead to what the sandbox hides, nor a pipe, which would block.
pub(super) fn open_plain_file(path: &Path) -> io::Result<File> {
    let file = File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(path)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::ErrorKind::InvalidInput.into()) }
}

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    match open_plain_file(from) {
        Ok(mut file) => io::copy(&mut file, &mut File::create(to)?).map(drop),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        Err(_) => symlink(from, to),
    }
}
