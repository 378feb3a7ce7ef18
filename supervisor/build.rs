//! Links the binary for a quick start. It is done here because `cargo install` reads no flags of the
//! project's.

use std::path::Path;
use std::process::Command;
use std::{env, fs, io};

/// rustc asks for these shared libraries. The linker reads a file in place of each as a script.
const STAND_INS: [(&str, &str); 3] = [
    ("libc.so", "GROUP(libc.a libgcc.a libgcc_eh.a)"),
    ("libm.so", "INPUT(libm.a)"),
    ("libgcc_s.so", "INPUT(libgcc_eh.a)"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-env-changed=SUBVISOR_DYNAMIC");
    if variable("TARGET") == variable("HOST") {
        let folder = variable("OUT_DIR");
        link_statically(folder.as_ref())?;
        gather_hot_code(folder.as_ref())?;
    }
    Ok(())
}

/// Loading three libraries and relocating would be a third of a command-line call's start, and most
/// of a worker's own memory.
fn link_statically(folder: &Path) -> io::Result<()> {
    let is_installed = |library| {
        let found = compiler().arg(format!("-print-file-name={library}")).output();
        found.is_ok_and(|found| Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_absolute())
    };
    if variable("TARGET").ends_with("linux-gnu")
        && !variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static")
        && variable("SUBVISOR_DYNAMIC").is_empty()
        && ["libc.a", "libm.a", "libgcc_eh.a"].into_iter().all(is_installed)
    {
        STAND_INS.into_iter().try_for_each(|(name, script)| fs::write(folder.join(name), script))?;
        link_with(&["-static", "-no-pie", &format!("-L{}", folder.display())]);
    }
    Ok(())
}

/// The kernel maps code 64 KiB at a time, so scattered functions would bring in most of the binary.
/// `scripts/hot-code` makes the list.
fn gather_hot_code(folder: &Path) -> io::Result<()> {
    // gold and mold cannot read such a script, and flags may have chosen one of them.
    if variable("PROFILE") != "release" || variable("CARGO_ENCODED_RUSTFLAGS").contains("link") {
        return Ok(());
    }
    let sections = |name| format!("*(.text.{name} .text.unlikely.{name})\n");
    let hot: String = include_str!("hot-code.txt").lines().map(sections).collect();
    let script = folder.join("hot-code.ld");
    fs::write(&script, format!("SECTIONS {{ .text.hot : {{\n{hot}}} }} INSERT BEFORE .text;"))?;
    let arguments = ["-T", &script.to_string_lossy()];
    let trial = compiler()
        .args(arguments)
        .args(["-shared", "-xc", "/dev/null", "-o"])
        .arg(folder.join("trial"))
        .output();
    if trial.is_ok_and(|trial| trial.status.success()) {
        link_with(&arguments);
    }
    Ok(())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn compiler() -> Command {
    Command::new(env::var("RUSTC_LINKER").unwrap_or("cc".into()))
}

fn link_with(arguments: &[&str]) {
    arguments.iter().for_each(|argument| println!("cargo::rustc-link-arg-bins={argument}"));
}
