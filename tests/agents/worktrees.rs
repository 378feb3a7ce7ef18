//! `--worktree` and `diff`. They need git.

use std::path::Path;

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::harness::{Rig, eventually};
use crate::support::{id, text};

impl Rig {
    /// With a repository in `repo`, whose one commit has `a` and `sub/b`.
    pub fn with_repository() -> Self {
        let rig = Self::new();
        rig.write(".gitconfig", "[user]\nname = test\nemail = test@example.org\n");
        let files = "echo one >a; mkdir sub; echo two >sub/b; echo '*.log' >.gitignore";
        rig.shell(&format!("git init -q repo && cd repo && {files} && git add . && git commit -qm first"))
            .ok();
        rig
    }

    #[track_caller]
    pub fn in_repo(&self, script: &str) -> String {
        self.shell(&format!("cd repo && {script}")).ok().stdout
    }

    #[track_caller]
    pub fn in_worktree(&self, options: &[&str], script: &str) -> Value {
        self.json(&[&["run", "--cwd", "repo", "--worktree"], options, &["--", "sh", "-ec", script]].concat())
    }

    #[track_caller]
    fn assert_no_worktree(&self) {
        assert_eq!(
            self.in_repo("git worktree list | wc -l; git for-each-ref | wc -l; find .git -name 't-*'"),
            "1\n1\n"
        );
    }
}

fn is_kept(task: &Value) -> bool {
    Path::new(task["worktree"]["path"].as_str().unwrap()).exists()
}

#[test]
fn a_patch_holds_commits_edits_and_new_files_and_applies() {
    let rig = Rig::with_repository();
    rig.in_repo("git config diff.noprefix true && git config color.ui always");
    let work = r"echo more >>a; git commit -qam more; git mv sub/b sub/c; printf '\0\377' >'bïn ary'; ln -s a link; chmod +x a; echo x >left.log";
    let task = rig.in_worktree(&[], work);
    assert_fields!(task, {"status": "completed", "worktree.base": rig.in_repo("git rev-parse HEAD").trim()});
    assert_eq!(rig.in_repo("git status --porcelain"), "");
    let path = task["worktree"]["path"].as_str().unwrap();
    let before = rig.in_repo(&format!("git -C {path} status --porcelain; git count-objects"));
    rig.in_repo(&format!("subvisor diff {} | git apply && diff -r --no-dereference -x .git -x left.log . {path} && test -x a -a ! -e left.log", id(&task)));
    assert_eq!(rig.in_repo(&format!("git -C {path} status --porcelain; git count-objects")), before);
}

#[test]
fn an_unchanged_worktree_goes_with_its_run_and_comes_back_for_the_next() {
    let rig = Rig::with_repository();
    let script = "checkpoint c\nshell pwd >~/where; cat b";
    let task = rig.json(&["run", "--cwd", "repo/sub", "--worktree", "--agent", "scripted", script]);
    assert_eq!(rig.read_when_written("where"), format!("{}/sub", task["worktree"]["path"].as_str().unwrap()));
    assert_eq!(task["cwd"], rig.read_when_written("where"));
    assert!(!is_kept(&task));
    rig.assert_no_worktree();
    let diff = rig.call(&["diff", id(&task)]).ok();
    assert!(
        diff.stdout.is_empty() && diff.stderr.contains("worktree and branch are gone"),
        "{}",
        diff.stderr
    );

    rig.in_repo("git commit -q --allow-empty -m later");
    for line in ["two", "three"] {
        let next = rig.json(&["continue", id(&task), &format!("shell echo {line} >>new")]);
        assert_eq!((&next["worktree"], &next["cwd"]), (&task["worktree"], &task["cwd"]));
    }
    assert!(
        rig.call(&["diff", id(&task)])
            .ok()
            .stdout
            .ends_with("+++ b/sub/new\n@@ -0,0 +1,2 @@\n+two\n+three\n")
    );
}

#[test]
fn every_kind_of_change_keeps_a_worktree() {
    let rig = Rig::with_repository();
    for change in [
        "rm a",
        "echo x >ignored.log",
        "echo eno >a",
        "echo x >>a; git add a; git show HEAD:a >a",
        "git commit -q --allow-empty -m empty",
        "git checkout -q --detach; git commit -q --allow-empty -m lost; git checkout -q -",
        "git init -q inner",
        "git init -q sub",
        "git update-index --assume-unchanged a; echo x >>a",
        "git update-index --skip-worktree a; echo x >>a",
    ] {
        let task = rig.in_worktree(&[], change);
        assert!(task["status"] == "completed" && is_kept(&task), "{change}: {task:#}");
        rig.call(&["diff", id(&task)]).ok();
    }
}

#[test]
fn no_setting_of_the_repository_hides_a_change() {
    for (setting, change, line) in [
        ("config core.ignoreStat true", "echo x >>a", "+x"),
        ("sparse-checkout set other", "mkdir sub; echo x >sub/b", "-two"),
        ("config core.autocrlf input; git config core.safecrlf true", r"printf 'x\r\n' >new", "+x"),
    ] {
        let rig = Rig::with_repository();
        rig.in_repo(&format!("git {setting}"));
        assert!(!is_kept(&rig.in_worktree(&[], "true")), "{setting}");
        let patch = rig.call(&["diff", id(&rig.in_worktree(&[], change))]).ok().stdout;
        assert!(
            patch.lines().any(|own| own == line) && patch.matches("diff --git").count() == 1,
            "{setting}: {patch}"
        );
    }
}

#[test]
fn changed_work_outlives_a_cancel_crashes_and_retention() {
    let rig = Rig::with_repository();
    let start = |script| rig.start(&["--cwd", "repo", "--worktree", "--", "sh", "-c", script]);
    let ids =
        ["echo x >new; echo >~/1; sleep 300", "echo x >new; echo >~/2; sleep 300", "echo >~/3; sleep 300"]
            .map(start);
    ["1", "2", "3"].into_iter().for_each(|name| drop(rig.read_when_written(name)));
    rig.signal(rig.supervisor(), SIGKILL);
    rig.call(&["stop", &ids[0]]).ok();
    for id in &ids[1..] {
        rig.signal(crate::harness::pid(&rig.show(id)["workerPid"]), SIGKILL);
    }
    let tasks = ids.each_ref().map(|id| rig.wait(id));
    rig.configure(r#"{"background_task": {"retentionMs": "1ms"}}"#);
    // An edit applies from the next task.
    rig.call(&["run", "--", "true"]).ok();
    eventually("all are pruned", || rig.list().is_empty());
    assert_eq!(tasks.each_ref().map(is_kept), [true, true, false]);
}

#[test]
fn twenty_at_once_do_not_collide() {
    let rig = Rig::with_repository();
    let script = |n| {
        if n % 2 == 0 { format!("echo {n} >{n}; git add .; git commit -qm {n}") } else { "git status".into() }
    };
    let runs: Vec<_> = (0..20)
        .map(|n| rig.spawn(&["run", "--json", "--cwd", "repo", "--worktree", "--", "sh", "-ec", &script(n)]))
        .collect();
    for (n, run) in runs.into_iter().enumerate() {
        let task = crate::harness::Ran::of(run).ok().json();
        assert_eq!(rig.call(&["diff", id(&task)]).ok().stdout.matches("\n+++ ").count(), 1 - n % 2);
    }
    assert_eq!(rig.in_repo("git worktree list | wc -l; git worktree prune -nv; git fsck 2>&1"), "11\n");
}

#[test]
fn a_task_that_is_stopped_while_git_works_leaves_nothing() {
    let rig = Rig::with_repository();
    rig.in_repo("echo 'a filter=slow' >.git/info/attributes && git config filter.slow.smudge 'echo >~/smudging; sleep 300'");
    let task = rig.start(&["--cwd", "repo", "--worktree", "--", "true"]);
    rig.read_when_written("smudging");
    assert_fields!(rig.json(&["stop", &task]), {"reason": "stopped", "pid": null});
    rig.assert_no_worktree();
    eventually("git is gone", || rig.programs().is_empty());
}

#[test]
fn it_says_what_is_left_out_and_refuses_what_has_no_head() {
    let rig = Rig::with_repository();
    rig.in_repo("echo dirty >>a && mkdir untracked");
    let mut run = rig.command(&[
        "run",
        "--cwd",
        "repo/untracked",
        "--worktree",
        "--",
        "sh",
        "-c",
        "cat ../a; git status --short",
    ]);
    let ran = crate::harness::Ran::from(
        run.env("GIT_DIR", rig.path("repo/.git")).env("GIT_WORK_TREE", rig.path("repo")).output().unwrap(),
    )
    .ok();
    assert!(ran.stdout == "one\n" && ran.stderr.contains("without your uncommitted changes"), "{ran:?}");

    rig.shell("git init -q empty; mkdir plain").ok();
    let refusal = |folder| {
        rig.call_json(&["run", "--cwd", folder, "--worktree", "--", "true"]).refused("invalid_input")
    };
    assert!(
        refusal("plain").contains("needs a git repository") && refusal("empty").contains("has no commit")
    );
    rig.call_json(&["diff", &rig.start(&["--", "true"])]).refused("invalid_input");
}

#[test]
fn a_sandboxed_worktree_can_commit_and_cannot_touch_the_checkout() {
    let rig = Rig::with_repository();
    if rig.refuses_sandbox() {
        return;
    }
    rig.in_repo("git branch other");
    let attempts =
        "for path in a new .git/config .git/hooks/pre-commit .git/HEAD .git/index .git/refs/heads/other; do
                      if echo x 2>/dev/null >>~/repo/$path; then echo wrote $path; fi; done";
    let planted = r#"git init -q inner; git -C inner commit -q --allow-empty -m x; git add inner 2>/dev/null
                     git -C inner config core.fsmonitor 'touch ~/escaped'; echo "gitdir: $PWD/inner/.git" >.git"#;
    let task = rig
        .in_worktree(&["--sandbox"], &format!("echo more >>a; git commit -qam more; {attempts}; {planted}"));
    assert_fields!(task, {"status": "completed", "sandbox": true});
    assert_eq!(text(&task), "");
    assert_eq!(rig.in_repo(&format!("git log -1 --format=%s {}", task["worktree"]["branch"])), "more\n");
    assert!(rig.call(&["diff", id(&task)]).ok().stdout.contains("+more"));
    assert!(!rig.path("escaped").exists());
}

#[test]
fn a_batch_of_fifty_gives_fifty_patches_and_its_rerun_repeats_only_the_failures() {
    let rig = Rig::with_repository();
    if rig.refuses_sandbox() {
        return;
    }
    let line = |n: u32| {
        let prompt = format!(
            "usage 10 10 0.01\nshell echo {n} >file-{n}\n{}",
            if n.is_multiple_of(10) { "{}" } else { "answer done" }
        );
        json!({"agent": "scripted", "prompt": prompt, "key": n, "worktree": true, "sandbox": true, "cwd": "repo"}).to_string() + "\n"
    };
    let batch = |last_step| {
        rig.write("jobs", (0..50).map(line).collect::<String>().replace("{}", last_step));
        rig.call_json(&["batch", "--jobs", "8", "--max-cost", "1", "jobs"]).json_lines()
    };
    assert_eq!(batch("crash").iter().filter(|task| task["status"] == "completed").count(), 45);
    let tasks = batch("answer done");
    assert_eq!(rig.list().len(), 55);
    assert_eq!(rig.in_repo("git status --porcelain --ignored"), "");
    for task in &tasks {
        assert_fields!(task, {"status": "completed"});
        rig.in_repo(&format!("subvisor diff {} | git apply", id(task)));
    }
    assert_eq!(rig.in_repo("cat file-* | sort -u | wc -l"), "50\n");
}
