//! Out of memory, the kernel is to kill a task before the worker that would report it.
//!
//! A child inherits its parent's score, so the worker takes the higher one while it starts a program.
//! That is much quicker than opening the child's own file in `/proc`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

const ABOVE_OWN: i32 = 500;

/// The file, and this process's own score.
static SCORE: LazyLock<Option<(File, i32)>> = LazyLock::new(|| {
    let (mut file, mut score) =
        (File::options().read(true).write(true).open("/proc/self/oom_score_adj").ok()?, String::new());
    file.read_to_string(&mut score).ok()?;
    Some((file, score.trim().parse().ok()?))
});

pub(super) struct Raised;

pub(super) fn raise() -> Raised {
    set(|own| (own.max(0) + ABOVE_OWN).min(1000));
    Raised
}

impl Drop for Raised {
    fn drop(&mut self) {
        set(|own| own);
    }
}

fn set(score: fn(i32) -> i32) {
    if let Some((file, own)) = &*SCORE {
        let _ = file.write_at(score(*own).to_string().as_bytes(), 0);
    }
}
