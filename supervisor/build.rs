//! Links the binary statically and at a fixed address. Loading three libraries and relocating would
//! be a third of a command-line call's start, and most of a worker's own memory.
//!
//! It is done here because `cargo install` reads no flags of the project's. `SUBVISOR_DYNAMIC=1`
//! leaves it out, and so does a C compiler with no static glibc.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

/// rustc asks for these shared libraries. The linker reads a file in place of each as a script.
const STAND_INS: [(&str, &str); 3] = [
    ("libc.so", "GROUP(libc.a libgcc.a libgcc_eh.a)"),
    ("libm.so", "INPUT(libm.a)"),
    ("libgcc_s.so", "INPUT(libgcc_eh.a)"),
];

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-env-changed=SUBVISOR_DYNAMIC");
    let variable = |name| env::var(name).unwrap_or_default();
    let is_plain_gnu = variable("TARGET") == variable("HOST")
        && variable("TARGET").ends_with("linux-gnu")
        && !variable("CARGO_CFG_TARGET_FEATURE").contains("crt-static");
    if !is_plain_gnu
        || !variable("SUBVISOR_DYNAMIC").is_empty()
        || !["libc.a", "libm.a", "libgcc_eh.a"].into_iter().all(is_installed)
    {
        return Ok(());
    }
    let folder = PathBuf::from(variable("OUT_DIR"));
    for (name, script) in STAND_INS {
        fs::write(folder.join(name), script)?;
    }
    for argument in ["-static", "-no-pie", &format!("-L{}", folder.display())] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
    Ok(())
}

fn is_installed(library: &str) -> bool {
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let found = Command::new(linker).arg(format!("-print-file-name={library}")).output();
    found.is_ok_and(|found| Path::new(String::from_utf8_lossy(&found.stdout).trim()).is_absolute())
}
