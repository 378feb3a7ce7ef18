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

use subvisor_protocol::{Result, Worktree};
use tempfile::TempDir;

use super::git::{Git, unusable};

const AS_PATCH: [&str; 5] = ["--patch", "--binary", "--no-ext-diff", "--no-textconv", "--full-index"];

pub struct Snapshot<'a> {
    worktree: &'a Worktree,
    git: Git,
    scratch: TempDir,
}

/// Writes the patch from its base, and gives the nested repositories that this leaves out.
pub fn patch(worktree: &Worktree, out: Stdio) -> Result<Vec<PathBuf>> {
    let (git, Worktree { path, branch, base, repository }) = (Git::new(None), worktree);
    if !Path::new(path).exists() {
        // It was unchanged, or its user has removed it and perhaps kept the branch.
        let tips = git
            .ask(repository, &["for-each-ref", "--format=%(objectname)", &format!("refs/heads/{branch}")])?;
        let tip = tips.lines().next().unwrap_or(base);
        return git
            .run_into(repository, &[&["diff-tree", "-r"], &AS_PATCH[..], &[base, tip]].concat(), out)
            .map(|_| Vec::new());
    }
    let snapshot = Snapshot::of(&git, worktree)?;
    let left_out = snapshot.stage_all()?;
    snapshot
        .git
        .run_into(path, &[&["diff-index", "--cached"], &AS_PATCH[..], &[base]].concat(), out)
        .map(|_| left_out)
}

impl<'a> Snapshot<'a> {
    pub fn of(git: &Git, worktree: &'a Worktree) -> Result<Self> {
        let scratch = copy_index(worktree).map_err(unusable)?;
        let objects = Path::new(&worktree.repository).join("objects");
        fs::write(scratch.path().join("objects/info/alternates"), objects.as_os_str().as_bytes())
            .map_err(unusable)?;
        let git = git
            .clone()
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
        let tracked = self.git.run(root, &["ls-files", "-z", "--stage"])?;
        let untracked = self.git.run(root, &["ls-files", "-z", "--others", "--exclude-standard"])?;
        let submodules = tracked
            .split(|&byte| byte == 0)
            .filter(|entry| entry.starts_with(b"160000"))
            .filter_map(|entry| entry.splitn(2, |&byte| byte == b'\t').nth(1));
        let nested: Vec<_> = submodules
            .chain(untracked.split(|&byte| byte == 0).filter(|name| name.ends_with(b"/")))
            .collect();
        let list = self.scratch.path().join("paths");
        let exclusions = nested.iter().flat_map(|name| [b"\0:(exclude,literal)", *name]);
        fs::write(&list, [&b"."[..]].into_iter().chain(exclusions).collect::<Vec<_>>().concat())
            .map_err(unusable)?;
        self.git.run(
            root,
            &["add", "--all", "--pathspec-file-nul", "--pathspec-from-file", &list.to_string_lossy()],
        )?;
        let holds_anything =
            |name: &PathBuf| fs::read_dir(root.join(name)).is_ok_and(|mut entries| entries.next().is_some());
        Ok(nested.into_iter().map(|name| OsStr::from_bytes(name).into()).filter(holds_anything).collect())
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
