//! What a process has inherited that it cannot shed, and so hands on to every task.

use std::fs;

pub struct Confinement {
    pid: i32,
    status: String,
    limits: String,
}

/// Hard limits that no task can be given more of.
const LIMITS: [&str; 6] = ["open files", "processes", "file size", "address space", "data size", "cpu time"];
const NAMESPACES: [(&str, &str); 4] =
    [("net", "network"), ("mnt", "mount"), ("pid", "pid"), ("user", "user")];

impl Confinement {
    pub fn of(pid: i32) -> Self {
        let read = |file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        Self { pid, status: read("status"), limits: read("limits") }
    }

    fn field(&self, name: &str) -> &str {
        self.status
            .lines()
            .find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))
            .unwrap_or_default()
            .trim()
    }

    fn hard_limit(&self, name: &str) -> u64 {
        let figures = self.limits.lines().find_map(|line| line.strip_prefix("Max ")?.strip_prefix(name));
        figures.and_then(|figures| figures.split_whitespace().nth(1)?.parse().ok()).unwrap_or(u64::MAX)
    }

    fn niceness(&self) -> i32 {
        // SAFETY: the call takes no pointer.
        unsafe { nix::libc::getpriority(nix::libc::PRIO_PROCESS, self.pid as u32) }
    }

    /// Each way in which this process is held tighter than `other`, or elsewhere.
    pub fn beyond(&self, other: &Self) -> Vec<String> {
        let mut found = Vec::new();
        let exceeds = |name| self.field(name).parse::<u64>().ok() > other.field(name).parse().ok();
        if exceeds("NoNewPrivs") {
            found.push("cannot gain privileges, so sudo fails, and it may be in a sandbox".into());
        }
        // Linux counts the filters only since 5.9.
        if exceeds("Seccomp") || exceeds("Seccomp_filters") {
            found.push("has a seccomp filter, so some system calls fail".into());
        }
        for (name, title) in NAMESPACES {
            let namespace = |of: &Self| fs::read_link(format!("/proc/{}/ns/{name}", of.pid)).ok();
            if namespace(self).is_some_and(|own| Some(own) != namespace(other)) {
                found.push(format!("is in another {title} namespace"));
            }
        }
        for name in LIMITS.into_iter().filter(|name| self.hard_limit(name) < other.hard_limit(name)) {
            found.push(format!("has a hard limit of {} on {name}", self.hard_limit(name)));
        }
        if self.niceness() > other.niceness() {
            found.push(format!("has a niceness of {}", self.niceness()));
        }
        for (name, title) in [("Cpus_allowed_list", "may use the CPUs"), ("Groups", "has the groups")] {
            found.extend(
                (self.field(name) != other.field(name)).then(|| format!("{title} [{}]", self.field(name))),
            );
        }
        found
    }
}
