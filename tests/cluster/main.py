"""The cases of scripts/cluster. After each, no process of the task is left, and Slurm's queue is empty."""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from engines import HOME, call, prepare_machine, start_slurm, start_sshd, until, write

Record = dict[str, Any]
GONE_SECONDS = 4
ORPHAN = "shell (trap '' TERM; setsid sleep 600 >/dev/null 2>&1 &)"


def subvisor(*args: str) -> Record:
    record: Record = json.loads(subprocess.run(["subvisor", "--json", *args], check=False, stdout=subprocess.PIPE).stdout)
    return record


def processes() -> dict[int, str]:
    """The names of all that is alive in this pid namespace."""
    found = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            name, _, rest = stat.read_text().partition("(")[2].rpartition(") ")
        except OSError:
            continue
        if not rest.startswith("Z"):
            found[int(stat.parent.name)] = name
    return found


def named(name: str) -> list[int]:
    return [pid for pid, own in processes().items() if own == name]


def expect(task: Record, **fields: object) -> None:
    assert {name: task.get(name) for name in fields} == fields, json.dumps(task, indent=2)


def start_with_orphan(role: str) -> Record:
    task = subvisor("run", "--background", "--agent", role, f"{ORPHAN}\nsay so far\nhang")
    until("it has spoken", lambda: "so far" in subvisor("output", task["id"])["content"] and named("sleep"))
    return subvisor("show", task["id"])


def harmed(role: str, harm: Callable[[Record], object]) -> None:
    task = start_with_orphan(role)
    began = time.monotonic()
    harm(task)
    task = subvisor("wait", task["id"])
    until("the far tree is gone", lambda: not named("sleep") and not named("subvisor-remote"))
    assert time.monotonic() - began < GONE_SECONDS, f"it took {time.monotonic() - began:.1f} s"
    expect(task, status="failed", reason="session_gone")
    assert "so far" in task["result"]["text"], task


def answer(role: str) -> None:
    task = subvisor("run", "--agent", role, "tool Read a; flood 2MB; answer 42")
    expect(task, status="completed", toolCalls=1, result={"text": "42", "truncated": False, "totalBytes": 2})
    assert task["outputBytes"] > 2_000_000, task


def variables(role: str) -> None:
    script = "shell cat /proc/$PPID/environ >program; cat /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/environ >worker"
    expect(subvisor("run", "--agent", role, script), status="completed")
    program, worker = (HOME / "program").read_text(), (HOME / "worker").read_text()
    assert "NAMED=named" in program and "PRIVATE" not in program, program
    assert "PATH=" in worker and "NAMED" not in worker and "PRIVATE" not in worker, worker


def loop(role: str) -> None:
    expect(subvisor("run", "--agent", role, "repeat 50 tool Read a; hang"), reason="tool_loop", toolCalls=20)


def stop_with_a_setsid_grandchild(role: str) -> None:
    task = subvisor("stop", "--grace", "200ms", start_with_orphan(role)["id"])
    expect(task, reason="stopped", stoppedBy="kill", leftovers=1)
    assert not named("sleep")


def killed_launcher(role: str) -> None:
    harmed(role, lambda task: os.kill(task["pid"], signal.SIGKILL))


def frozen_launcher(role: str) -> None:
    harmed(role, lambda task: os.kill(task["pid"], signal.SIGSTOP))


def frozen_network(role: str) -> None:
    try:
        harmed(role, lambda _: call("ip", "link", "set", "lo", "down"))
    finally:
        call("ip", "link", "set", "lo", "up")


def killed_far_worker(role: str) -> None:
    harmed(role, lambda _: os.kill(named("subvisor-remote")[0], signal.SIGKILL))


def killed_near_worker(role: str) -> None:
    harmed(role, lambda task: os.kill(task["workerPid"], signal.SIGKILL))


def scancel(role: str) -> None:
    harmed(role, lambda _: call("scancel", call("squeue", "--noheader", "--format=%i").strip()))


def queue(role: str) -> None:
    first = start_with_orphan(role)
    kept, stopped = (subvisor("run", "--background", "--agent", role, "answer late")["id"] for _ in range(2))
    until("both are queued", lambda: call("squeue", "--noheader", "--states=PD").count("\n") == 2)
    subprocess.run(["subvisor", "wait", "--timeout", f"{GONE_SECONDS + 1}s", kept], check=False, capture_output=True)
    expect(subvisor("show", kept), status="pending")
    expect(subvisor("stop", stopped), reason="stopped", startedAt=None)
    subvisor("stop", "--grace", "100ms", first["id"])
    expect(subvisor("wait", kept), status="completed")


COMMON = [answer, variables, loop, stop_with_a_setsid_grandchild]
FAULTS = [killed_launcher, frozen_launcher, frozen_network, killed_far_worker, killed_near_worker]
ENGINES = {
    "ssh": (start_sshd, [*COMMON, *FAULTS]),
    "srun": (start_slurm, [*COMMON, queue, scancel, *FAULTS]),
}


def check(role: str, case: Callable[[str], None]) -> bool:
    before, began = processes(), time.monotonic()

    def left() -> list[str]:
        return [name for pid, name in processes().items() if pid not in before]

    try:
        try:
            case(role)
        finally:
            call("subvisor", "shutdown")
        until("no process is left", lambda: not left())
        if role == "srun":
            until("squeue is empty", lambda: not call("squeue", "--noheader"), seconds=120)
        verdict = "ok"
    except AssertionError as failure:
        verdict = f"FAILED: {failure}; alive: {left()}"
    print(f"{role:5} {case.__name__.replace('_', ' '):30} {time.monotonic() - began:5.1f} s  {verdict}", flush=True)
    return verdict == "ok"


def main() -> int:
    prepare_machine()
    os.chdir(HOME)
    os.environ.update(SUBVISOR_HOME=str(HOME / "home"), NAMED="named", PRIVATE="private")
    results = []
    for name in sys.argv[1:] or ENGINES:
        start, cases = ENGINES[name]
        role = {"runner": "events", "command": ["subvisor", "scripted"], "launcher": start(), "passEnv": ["NAMED"]}
        limits = {"sessionGoneTimeoutMs": f"{GONE_SECONDS}s"}
        write("home/config.jsonc", json.dumps({"agents": {name: role}, "background_task": limits}))
        results += [check(name, case) for case in cases]
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
