//! The examples in the README and `docs/`, run as a reader would type them.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use serde_json::json;

use crate::harness::{BINARY, Rig};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths =
        docs.filter(|path| path.extension().unwrap() == "md").chain([Path::new(ROOT).join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

/// A checkout to work in, where `cargo` and `claude` do nothing, and `codex` edits a file and gives
/// a recorded answer.
fn reader() -> Rig {
    let rig = Rig::with_repository();
    rig.in_repo("mkdir ~/bin; echo uncommitted >>sub/b");
    let recording = format!("{ROOT}/tests/recordings/codex/two_tools.1.jsonl");
    for (name, script) in [
        ("cargo", String::new()),
        ("claude", String::new()),
        ("codex", format!("echo edited >>a; cat '{recording}'")),
    ] {
        let program = rig.write(&format!("bin/{name}"), format!("#!/bin/sh\n{script}\n"));
        fs::set_permissions(program, fs::Permissions::from_mode(0o755)).unwrap();
    }
    symlink(format!("{ROOT}/scripts"), rig.path("repo/scripts")).unwrap();
    rig
}

/// Each line must succeed, unless its comment says `exits with N`.
fn type_in<'a>(rig: &Rig, page: &Path, lines: impl Iterator<Item = &'a str>) {
    let checked = |line: &str| match line.split_once("# exits with ") {
        Some((command, comment)) => {
            let code = comment.split(|c: char| !c.is_ascii_digit()).next().unwrap();
            format!("code=0; {command} || code=$?; test $code = {code}\n")
        }
        None => format!("{line}\n"),
    };
    let script = format!("PATH=$HOME/bin:$PATH; cd repo\n{}", lines.map(checked).collect::<String>());
    let mut shell = rig.program("bash");
    shell.args(["-exo", "pipefail", "-c", &script]).env("SUBVISOR", BINARY).env("TMPDIR", rig.path(""));
    let ran = shell.output().unwrap();
    assert!(ran.status.success(), "{}:\n{}", page.display(), String::from_utf8_lossy(&ran.stderr));
}

#[test]
fn the_shell_examples_work() {
    let mut count = 0;
    for (path, page) in pages().iter().filter(|(_, page)| page.contains("```sh")) {
        let (rig, examples) = (reader(), blocks(page, "sh"));
        if !(examples.concat().contains("--sandbox") && rig.refuses_sandbox()) {
            count += examples.len();
            type_in(&rig, path, examples.iter().flat_map(|example| example.lines()));
        }
    }
    assert!(count >= 10, "only {count} examples were found");
}

#[test]
fn the_operators_session_works_on_tasks_that_stand_in_for_those_it_names() {
    let (rig, path) = (reader(), Path::new(ROOT).join("docs/operating.md"));
    let mut page = fs::read_to_string(&path).unwrap();
    for named in ["t-d34qwt", "t-0w0fg7"] {
        page = page.replace(named, &rig.start_script(&[], "tool Bash; hang"));
    }
    let sessions = blocks(&page, "console").concat();
    type_in(&rig, &path, sessions.lines().filter_map(|line| line.strip_prefix("$ ")));
    assert_eq!(rig.list().iter().map(|task| &task["status"]).collect::<Vec<_>>(), ["cancelled", "running"]);
}

#[test]
fn the_example_configurations_load_and_the_example_batch_runs() {
    let rig = reader();
    rig.configure(&json!({"agents": {"mine": {"runner": "text", "command": ["cat"]}}}).to_string());
    let mut count = 0;
    for (path, page) in pages() {
        for (language, command) in
            [("jsonc", "subvisor config check ~/file"), ("jsonl", "subvisor batch ~/file")]
        {
            for example in blocks(&page, language) {
                rig.write("file", example);
                type_in(&rig, &path, [command].into_iter());
                count += 1;
            }
        }
    }
    assert!(count >= 6 && rig.list().len() == 2, "only {count} examples were found");
}

#[test]
fn each_link_leads_to_a_file_and_a_heading_that_exist() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for (path, page) in pages() {
        let links = page.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.starts_with("https:")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = |text: String| {
                heading.is_empty()
                    || text.lines().any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(fs::read_to_string(target).is_ok_and(has_heading), "{link} in {}", path.display());
        }
    }
}
