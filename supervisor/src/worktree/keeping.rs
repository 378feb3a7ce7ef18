//! Making a worktree, and removing one that is unchanged. Both happen under a draft's name, with one
//! rename between, so that after any crash a worktree is whole or absent.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use subvisor_protocol::isolation::Checkout;
use subvisor_protocol::text::quote;
use subvisor_protocol::{Code, Result, Worktree};
use subvisor_worker::os::remove_tree;

use super::git::{Git, unusable};
use super::snapshot::Snapshot;

/// Keeps a branch's folder, which a sandbox's rule is tied to, when git packs the branch away.
const PLACEHOLDER: &str = ".subvisor";

pub fn find(git: &Git, folder: &Path) -> Result<(Checkout, bool)> {
    let shown = quote(&folder.to_string_lossy());
    let outside = |error: subvisor_protocol::Error| {
        error.code.because(format!("a worktree needs a git repository, and {shown} is in none that can be used ({error}); run it from one"))
    };
    let repository =
        git.ask(folder, &["rev-parse", "--path-format=absolute", "--git-common-dir"]).map_err(outside)?;
    let commit = git.ask(folder, &["rev-parse", "--verify", "HEAD^{commit}"]).map_err(|_| {
        Code::InvalidInput.because(format!(
            "a worktree starts from HEAD, and the repository of {shown} has no commit; make one"
        ))
    })?;
    let subfolder = git.ask(folder, &["rev-parse", "--show-prefix"])?;
    // A bare repository has no status.
    let is_dirty = git
        .run(folder, &["status", "--porcelain", "--untracked-files=normal"])
        .is_ok_and(|changes| !changes.is_empty());
    Ok((Checkout { repository, commit, subfolder }, is_dirty))
}

pub fn make(git: &Git, worktree: &Worktree, subfolder: &str) -> Result<()> {
    let Worktree { path, branch, base, repository } = worktree;
    let draft = Draft::take(worktree).map_err(unusable)?;
    if !Path::new(path).exists() {
        draft.discard(git)?;
        let (place, start) = (
            draft.path.to_string_lossy(),
            git.ask(repository, &["rev-parse", "--verify", &format!("refs/heads/{branch}")]),
        );
        let add = [
            "worktree",
            "add",
            "--quiet",
            "--no-checkout",
            "-B",
            branch,
            &place,
            start.as_ref().unwrap_or(base),
        ];
        one_at_a_time(worktree, || git.run(repository, &add))?;
        git.run(&draft.path, &["reset", "--quiet", "--hard", "--no-recurse-submodules"])?;
        let settle = || {
            // The caller's folder may hold nothing that is committed.
            fs::create_dir_all(draft.path.join(subfolder))?;
            fs::write(worktree.git_folder().join("gitdir"), format!("{path}/.git\n"))?;
            // With `worktree.useRelativePaths`, git's own would be wrong after the rename.
            fs::write(draft.path.join(".git"), format!("gitdir: {}\n", worktree.git_folder().display()))?;
            fs::rename(&draft.path, path)
        };
        settle().map_err(unusable)?;
    }
    // A repository that keeps its branches in a table has no such folders.
    for folder in worktree.branch_folders() {
        let _ = fs::create_dir_all(&folder).and_then(|()| File::create_new(folder.join(PLACEHOLDER)));
    }
    Ok(())
}

pub fn tidy(git: &Git, worktree: &Worktree) -> Result<()> {
    let draft = Draft::take(worktree).map_err(unusable)?;
    if Path::new(&worktree.path).exists() {
        if has_moved(git, worktree)?
            || holds_what_git_skips(worktree.path.as_ref()).unwrap_or(true)
            || Snapshot::of(git, worktree)?.has_changes()?
        {
            return Ok(());
        }
        fs::rename(&worktree.path, &draft.path).map_err(unusable)?;
    }
    draft.discard(git)
}

/// Whether its HEAD is, or ever was, at another commit.
fn has_moved(git: &Git, worktree: &Worktree) -> Result<bool> {
    let head = format!("worktrees/{}/HEAD", worktree.name());
    let now =
        git.ask(&worktree.repository, &["rev-parse", &head, &format!("refs/heads/{}", worktree.branch)])?;
    let earlier = git.ask(&worktree.repository, &["rev-list", "--walk-reflogs", &head])?;
    Ok(now.lines().chain(earlier.lines()).any(|commit| commit != worktree.base))
}

/// A repository below the top. A folder that cannot be read, which git skips too, is an error.
fn holds_what_git_skips(top: &Path) -> io::Result<bool> {
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            let is_folder = entry.file_type()?.is_dir();
            if entry.file_name() == ".git" && (is_folder || folder != top) {
                return Ok(true);
            }
            if is_folder {
                folders.push(entry.path());
            }
        }
    }
    Ok(false)
}

/// git fails where it finds another worktree half made.
fn one_at_a_time<T>(worktree: &Worktree, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let repository = File::open(&worktree.repository).map_err(unusable)?;
    // Not every file system can lock a folder, and most calls get through without.
    let _ = repository.lock();
    work()
}

/// The right to a worktree's draft. An errand of a supervisor that crashed may still hold it.
struct Draft<'a> {
    worktree: &'a Worktree,
    path: PathBuf,
    _lock: File,
}

impl<'a> Draft<'a> {
    fn take(worktree: &'a Worktree) -> io::Result<Self> {
        let path = draft_of(worktree);
        fs::create_dir_all(path.with_file_name(""))?;
        let lock = File::create(path.with_extension("lock"))?;
        lock.lock().map(|()| Self { worktree, path, _lock: lock })
    }

    /// Removes it and what git knows of it, and its branch unless that has commits.
    fn discard(&self, git: &Git) -> Result<()> {
        let Worktree { branch, base, repository, .. } = self.worktree;
        let remove = |folder: &Path| remove_tree(folder).map_err(unusable);
        // Its user has moved it elsewhere with git.
        let link = fs::read_to_string(self.worktree.git_folder().join("gitdir")).unwrap_or_default();
        if Some(Path::new(link.trim_end())).is_some_and(|link| {
            link.exists() && !link.starts_with(self.path.canonicalize().unwrap_or(self.path.clone()))
        }) {
            return Ok(());
        }
        one_at_a_time(self.worktree, || {
            remove(&self.worktree.git_folder())?;
            for folder in self.worktree.branch_folders() {
                let _ = fs::remove_file(folder.join(PLACEHOLDER));
            }
            let _ = git.run(repository, &["update-ref", "-d", &format!("refs/heads/{branch}"), base]);
            Ok(())
        })?;
        remove(&self.path)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.path.with_extension("lock"));
    }
}

pub fn draft_of(worktree: &Worktree) -> PathBuf {
    Path::new(&worktree.path).with_file_name(".drafts").join(worktree.name())
}
