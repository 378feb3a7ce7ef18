"""A one-node Slurm and an OpenSSH server, for a process that has namespaces of its own."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

HOME = Path.home()
NODE = "node"


def call(*argv: str | Path) -> str:
    return subprocess.run(argv, check=True, text=True, stdout=subprocess.PIPE, stdin=subprocess.DEVNULL).stdout


def until(what: str, condition: Callable[[], object], seconds: float = 30) -> None:
    give_up = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up, f"gave up waiting until {what}"
        time.sleep(0.02)


def write(name: str, text: str) -> Path:
    path = HOME / name
    path.parent.mkdir(mode=0o700, exist_ok=True)
    path.write_text("".join(line.strip() + "\n" for line in text.strip().splitlines()))
    return path


def serve(*argv: str | Path) -> None:
    """It ends with the pid namespace."""
    with (HOME / f"{Path(argv[0]).name}.log").open("w") as log:
        subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def prepare_machine() -> None:
    assert os.getppid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"], "run scripts/cluster"
    socket.sethostname(NODE)
    call("ip", "link", "set", "lo", "up")
    # Name look-ups fail where 127.0.0.1 is the only address.
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    call("mount", "-t", "tmpfs", "-o", "mode=755", "none", "/run")
    # slurmd insists on a cgroup plugin, which this leaves with nothing to do.
    call("mount", "-t", "tmpfs", "-o", "ro", "none", "/sys/fs/cgroup")
    users = f"root:*:0:0::{HOME}:/bin/sh\nsshd:*:100:65534::/run/sshd:/bin/false\nnobody:*:65534:65534::/:/bin/false"
    for name, text in {"passwd": users, "shadow": "root:*:::::::", "hosts": f"127.0.0.1 localhost {NODE}"}.items():
        call("mount", "--bind", write(name, text), f"/etc/{name}")


def start_sshd() -> list[str]:
    """Gives the launcher."""
    Path("/run/sshd").mkdir()
    write(".ssh/rc", "echo Welcome to the node.")
    for key in ["host_key", "user_key"]:
        call("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", HOME / key)
    server = f"""
        ListenAddress 127.0.0.1
        HostKey {HOME}/host_key
        AuthorizedKeysFile {HOME}/user_key.pub
        StrictModes no
        UsePAM no
        SetEnv PATH={os.environ["PATH"]}
    """
    client = f"""
        IdentityFile {HOME}/user_key
        UserKnownHostsFile {write("known_hosts", f"{NODE} {(HOME / 'host_key.pub').read_text()}")}
        BatchMode yes
    """
    serve(shutil.which("sshd") or "sshd", "-D", "-e", "-f", write("sshd_config", server))
    until("sshd listens", lambda: "listening" in (HOME / "sshd.log").read_text())
    return ["ssh", "-F", str(write("ssh_config", client)), NODE]


def start_slurm() -> list[str]:
    """Gives the launcher."""
    key = write("munge.key", os.urandom(64).hex())
    key.chmod(0o600)
    munge = Path("/run/munge.socket")
    files = [f"--{kind}-file={HOME}/munged.{kind}" for kind in ["pid", "seed"]]
    serve("munged", "--foreground", "--force", f"--key-file={key}", f"--socket={munge}", *files)
    until("munged listens", munge.exists)
    write("cgroup.conf", "CgroupPlugin=cgroup/v1")
    settings = f"""
        ClusterName=test
        SlurmctldHost={NODE}(127.0.0.1)
        SlurmUser=root
        AuthInfo=socket={munge}
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        JobAcctGatherType=jobacct_gather/none
        MpiDefault=none
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SchedulerParameters=sched_interval=1
        SlurmdParameters=config_overrides
        ReturnToService=2
        # Only this frees the allocation of an srun that died with no chance to give it back.
        InactiveLimit=10
        StateSaveLocation={HOME}/slurm-state
        SlurmdSpoolDir={HOME}/slurm-spool
        NodeName={NODE} NodeAddr=127.0.0.1 CPUs=1
        PartitionName=all Nodes={NODE} Default=YES State=UP
    """
    os.environ["SLURM_CONF"] = str(write("slurm.conf", settings))
    for folder in ["slurm-state", "slurm-spool"]:
        (HOME / folder).mkdir()
    serve("slurmctld", "-D")
    serve("slurmd", "-D")
    until("the node is idle", lambda: call("sinfo", "--noheader", "--format=%t").strip() == "idle")
    return ["srun", "-u"]
