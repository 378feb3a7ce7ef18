//! A task sees its caller's world, and nothing of the supervisor's.

use crate::harness::Rig;

#[test]
fn a_task_gets_its_callers_environment_folder_umask_and_limits() {
    let rig = Rig::new();
    rig.shell("mkdir old new; cd old; umask 077; ulimit -Sn 300; A=old subvisor run -- true").ok();
    rig.write("new/look", "env | sort; pwd; umask; ulimit -Sn; ulimit -Sc; ulimit -Ss; nice");
    let look = |through: &str| {
        rig.shell(&format!(
            "cd new; umask 027; ulimit -Sn 200; ulimit -Ss 4000; B=new nice {through} sh look"
        ))
        .ok()
    };
    let own = |text: String| {
        text.lines().filter(|line| !line.starts_with("SUBVISOR_")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(own(look("subvisor run --").stdout), own(look("").stdout));
}

#[test]
fn one_tasks_world_does_not_reach_the_next() {
    let rig = Rig::new();
    let look = "sh -c 'echo $A; umask; ulimit -Hn; nice'";
    rig.shell(&format!("umask 077; ulimit -n 100; A=first nice subvisor run -- {look}")).ok();
    rig.call(&["shutdown"]).ok();
    let plain = rig.shell(&format!("subvisor run -- {look}")).ok().stdout;
    rig.shell(&format!("umask 077; ulimit -n 100; A=first nice subvisor run -- {look}")).ok();
    assert_eq!(rig.shell(&format!("subvisor run -- {look}")).ok().stdout, plain);
    assert_eq!(rig.shell(look).stdout, plain);
}

#[test]
fn a_task_gets_clean_signals() {
    let rig = Rig::new();
    let ran =
        rig.shell("trap '' INT TERM HUP PIPE USR1; subvisor run -- grep -E 'Sig(Blk|Ign)' /proc/self/status");
    assert_eq!(ran.ok().stdout, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
}

#[test]
fn a_task_gets_only_its_three_streams() {
    let rig = Rig::new();
    let ran = rig.shell("exec 7> leak; subvisor run -- sh -c 'ls /proc/$$/fd; true'");
    assert_eq!(ran.ok().stdout, "0\n1\n2\n");
}

#[test]
fn cwd_and_env_go_on_top_of_the_callers() {
    let rig = Rig::new();
    let ran = rig.shell("mkdir sub; A=1 B=2 subvisor run --cwd sub --env B=x=y --env C= -- sh -c 'pwd; echo $A $B ${C-unset}.'");
    assert_eq!(ran.ok().stdout, format!("{}\n1 x=y .\n", rig.path("sub").display()));
    assert_fields!(rig.list()[0], {"cwd": rig.path("sub")});
}

#[test]
fn the_program_is_looked_up_on_the_callers_path() {
    let rig = Rig::new();
    rig.call(&["list"]).ok();
    let ran = rig.shell("mkdir bin; ln -s $(command -v sh) bin/mine; PATH=$PWD/bin:$PATH subvisor run -- mine -c 'echo found'");
    assert_eq!(ran.ok().stdout, "found\n");
}

#[test]
fn arguments_pass_through_no_shell() {
    let rig = Rig::new();
    let ran = rig.call(&["run", "--", "printf", "[%s]", "$HOME", "*", "", "a b", "--json", "--"]);
    assert_eq!(ran.ok().stdout, "[$HOME][*][][a b][--json][--]");
}
