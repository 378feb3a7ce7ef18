//! Keeping the caller's environment, which the launcher needs, from the far machine and its program.

use std::collections::HashSet;

use subvisor_protocol::Bytes;

/// What a program needs where an engine gives it no login.
const BASICS: [&str; 6] = ["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG"];
/// `srun` exports only the variables that this lists, and by default all.
const SLURM_EXPORT: &str = "SLURM_EXPORT_ENV";
/// A fingerprint of each of the caller's variables. It gets across only with an engine that copies
/// the whole environment, so it gives nothing away.
const FINGERPRINTS: &str = "SUBVISOR_CALLERS";

/// What the launcher gets on top of the caller's variables.
pub(super) fn for_launcher(callers: &[(Bytes, Bytes)]) -> [(Bytes, Bytes); 2] {
    let private = callers.iter().filter(|(name, _)| !BASICS.contains(&&*name.lossy()));
    let prints: Vec<_> = private.map(fingerprint).collect();
    [(SLURM_EXPORT.into(), BASICS.join(",").into()), (FINGERPRINTS.into(), prints.join(",").into())]
}

/// Leaves what the far machine or the engine has set, and the basics.
pub(super) fn drop_callers(env: &mut Vec<(Bytes, Bytes)>) {
    let list = std::env::var(FINGERPRINTS).unwrap_or_default();
    let prints: HashSet<_> = list.split(',').collect();
    env.retain(|variable| {
        ![SLURM_EXPORT, FINGERPRINTS].contains(&&*variable.0.lossy())
            && !prints.contains(&*fingerprint(variable))
    });
}

/// FNV-1a, which unlike the standard library's hash is the same in every build.
fn fingerprint((name, value): &(Bytes, Bytes)) -> String {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:x}", name.0.iter().chain(b"=").chain(&value.0).fold(0xcbf2_9ce4_8422_2325, step))
}
