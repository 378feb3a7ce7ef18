//! What has changed in a worktree, found without writing to it or to its repository.
//!
//! A sandboxed task can write the worktree's own git folder and plant repositories in it, and a
//! setting there could make git run a program. So git is given a copy of the index and nothing else
//! of that folder, and is kept out of nested repositories.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use subvisor_protocol::text::quote;
use subvisor_protocol::{Result, Worktree};
use tempfile::TempDir;

use super::git::{Git, unusable};

const AS_PATCH: [&str; 5] = ["--patch", "--binary", "--no-ext-diff", "--no-textconv", "--full-index"];

const SEES_ALL: [&str; 4] =
    ["core.ignoreStat=false", "core.sparseCheckout=false", "index.sparse=false", "core.safecrlf=false"];

pub struct Snapshot<'a> {
    worktree: &'a Worktree,
    git: Git,
    scratch: TempDir,
}

/// Writes the patch from its base, and says what that leaves out.
pub fn patch(worktree: &Worktree, out: File) -> Result<Vec<String>> {
    let (git, Worktree { path, branch, base, repository }) = (Git::new(None), worktree);
    let write = |git: &Git, folder: &str, verb: [&str; 2], commits: &[&str]| {
        let out = out.try_clone().map_err(unusable)?;
        git.run_with(folder, &[&verb, &AS_PATCH[..], commits].concat(), Stdio::null(), out.into())
    };
    let mut notes = Vec::new();
    if Path::new(path).exists() {
        let snapshot = Snapshot::of(&git, worktree)?;
        let nested = snapshot.stage_all()?.into_iter();
        notes.extend(nested.map(|name| {
            format!("{} is a repository of its own, and is left out", quote(&name.to_string_lossy()))
        }));
        write(&snapshot.git, path, ["diff-index", "--cached"], &[base])?;
        let is_empty = out.metadata().map_err(unusable)?.len() == 0;
        if is_empty {
            notes.push(format!(
                "the patch is empty; ignored or unreadable files, or commits on another branch, may be in {}",
                quote(path)
            ));
        }
    } else {
        // It was unchanged, or its user has removed it and perhaps kept the branch.
        let tips = git
            .ask(repository, &["for-each-ref", "--format=%(objectname)", &format!("refs/heads/{branch}")])?;
        write(&git, repository, ["diff-tree", "-r"], &[base, tips.lines().next().unwrap_or(base)])?;
        notes.push(match tips.is_empty() && !worktree.git_folder().exists() {
            true => {
                "its worktree and branch are gone: they were unchanged, or have been removed since".into()
            }
            false => format!("{} is not there, so this holds only the branch's commits", quote(path)),
        });
    }
    let is_in_subfolder =
        git.ask(".", &["rev-parse", "--show-prefix"]).is_ok_and(|prefix| !prefix.is_empty());
    if is_in_subfolder {
        notes.push(
            "apply it from the repository's top: here `git apply` skips what lies outside this folder".into(),
        );
    }
    Ok(notes)
}

impl<'a> Snapshot<'a> {
    pub fn of(git: &Git, worktree: &'a Worktree) -> Result<Self> {
        let scratch = copy_index(worktree).map_err(unusable)?;
        let objects = Path::new(&worktree.repository).join("objects");
        fs::write(scratch.path().join("objects/info/alternates"), objects.as_os_str().as_bytes())
            .map_err(unusable)?;
        let git = git
            .clone()
            .setting(&SEES_ALL)
            .with("GIT_DIR", scratch.path())
            .with("GIT_COMMON_DIR", &worktree.repository)
            .with("GIT_WORK_TREE", &worktree.path)
            .with("GIT_OBJECT_DIRECTORY", scratch.path().join("objects"));
        Ok(Self { worktree, git, scratch })
    }

    /// An ignored file counts, as it may be the task's whole work.
    pub fn has_changes(&self) -> Result<bool> {
        let prints = |args: &[&str]| self.git.run(&self.worktree.path, args).map(|output| !output.is_empty());
        let is_staged = || prints(&["diff-index", "--cached", "--name-only", &self.worktree.base]);
        Ok(prints(&["ls-files", "--others", "--directory", "--no-empty-directory"])?
            || is_staged()?
            || !self.stage_all()?.is_empty()
            || is_staged()?)
    }

    /// Gives the nested repositories that hold anything.
    fn stage_all(&self) -> Result<Vec<PathBuf>> {
        let root = Path::new(&self.worktree.path);
        let tracked = self.git.run(root, &["ls-files", "-z", "-v", "--stage"])?;
        // Each is a tag, a mode, and after a tab its path.
        let tracked = || {
            tracked
                .split(|&byte| byte == 0)
                .filter_map(|entry| Some((entry, entry.splitn(2, |&byte| byte == b'\t').nth(1)?)))
        };
        // git does not look at a file that has one of these marks.
        let is_hidden = |(entry, name): &(&[u8], &[u8])| match entry[0] {
            b'S' | b's' => root.join(OsStr::from_bytes(name)).symlink_metadata().is_ok(),
            tag => tag.is_ascii_lowercase(),
        };
        let hidden: Vec<_> = tracked().filter(is_hidden).flat_map(|(_, name)| [name, b"\0"]).collect();
        for unmark in
            ["--no-assume-unchanged", "--no-skip-worktree"].into_iter().filter(|_| !hidden.is_empty())
        {
            self.feed(&["update-index", unmark, "-z", "--stdin"], hidden.concat())?;
        }
        let untracked = self.git.run(root, &["ls-files", "-z", "--others", "--exclude-standard"])?;
        let submodules =
            tracked().filter(|(entry, _)| entry[2..].starts_with(b"160000")).map(|(_, name)| name);
        let nested: Vec<_> = submodules
            .chain(untracked.split(|&byte| byte == 0).filter(|name| name.ends_with(b"/")))
            .collect();
        let exclusions = nested.iter().flat_map(|name| [b"\0:(exclude,literal)", *name]);
        let paths = [&b"."[..]].into_iter().chain(exclusions).collect::<Vec<_>>().concat();
        self.feed(&["add", "--all", "--pathspec-file-nul", "--pathspec-from-file=-"], paths)?;
        let holds_anything =
            |name: &PathBuf| fs::read_dir(root.join(name)).is_ok_and(|mut entries| entries.next().is_some());
        Ok(nested.into_iter().map(|name| OsStr::from_bytes(name).into()).filter(holds_anything).collect())
    }

    fn feed(&self, args: &[&str], input: Vec<u8>) -> Result<()> {
        let list = self.scratch.path().join("input");
        let input = fs::write(&list, input).and_then(|()| File::open(&list)).map_err(unusable)?;
        self.git.run_with(&self.worktree.path, args, input.into(), Stdio::null()).map(drop)
    }
}

fn copy_index(worktree: &Worktree) -> io::Result<TempDir> {
    let scratch = tempfile::tempdir()?;
    fs::create_dir_all(scratch.path().join("objects/info"))?;
    fs::write(scratch.path().join("HEAD"), &worktree.base)?;
    for entry in fs::read_dir(worktree.git_folder())? {
        let (name, file) = entry.and_then(|entry| Ok((entry.file_name(), entry.metadata()?)))?;
        if file.is_file() && (name == "index" || name.as_bytes().starts_with(b"sharedindex.")) {
            let copy = scratch.path().join(&name);
            fs::copy(worktree.git_folder().join(name), &copy)?;
            // By its time git knows which files may have changed too soon after it to show that.
            File::open(copy)?.set_modified(file.modified()?)?;
        }
    }
    Ok(scratch)
}
