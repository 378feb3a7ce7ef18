"""What subvisor's own features cost, and what it takes at rest and under a flood."""

import json
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from report import Row, against, beyond, milliseconds
from rig import Program, Rig, cpu_seconds, figure, interleaved, scratch_rig, sleeps, wake_ups


def parent(rig: Rig) -> Iterator[Row]:
    def hook() -> float:
        began = time.perf_counter()
        ran = subprocess.run(
            [rig.subvisor.path, "hook"], input=b'{"hook_event_name": "Stop"}', env=rig.env, check=True, capture_output=True
        )
        assert not ran.stdout + ran.stderr
        return time.perf_counter() - began

    with rig.rust_client("echo") as held, rig.mcp_server() as call:
        tool, rust, hooks = interleaved(500, lambda: call("agent", prompt="go", subagent_type="echo"), held, hook)
        assert rig.subvisor.json("session", "list")[-1]["turn"] == 501
    yield beyond("an agent that echoes, MCP `agent`", tool, "Rust client", rust)
    yield "`hook` with nothing owed", milliseconds(hooks), "", ""


def sandbox(rig: Rig) -> Iterator[Row]:
    (rig.folder / "work").mkdir()
    run = partial(rig.subvisor.seconds, "run", "--cwd", str(rig.folder / "work"))
    inside, plain = interleaved(500, lambda: run("--sandbox", "--", "/bin/true"), lambda: run("--", "/bin/true"))
    beside = sum(len(os.listdir(folder)) for folder in (rig.folder / "home").parents)
    yield beyond(f"`/bin/true` with `--sandbox`, {beside} entries on the way to the home", inside, "without", plain)


def history(rig: Rig) -> Iterator[Row]:
    def fill(home: Rig, count: int) -> str:
        """Ten live tasks after `count` old ones, and the id of one of those."""
        home.configure({"taskCleanupDelayMs": "1s", "maxQueued": count})
        home.batch(count, jobs=4)
        old = str(home.subvisor.json("run", "--", "echo", "old")["id"])
        home.start_sleepers(10)
        time.sleep(2)
        return old

    with scratch_rig(rig.build) as large:
        few, many = fill(rig, 1000), fill(large, 100_000)
        for verb, small_args, large_args in [("list", [], []), ("show", [few], [many])]:
            calls = partial(large.subvisor.seconds, verb, *large_args), partial(rig.subvisor.seconds, verb, *small_args)
            ours, baseline = interleaved(200, *calls)
            yield against(f"`{verb}` with 100,000 tasks in history", ours, "with 1,000", baseline)


def rest(rig: Rig) -> Iterator[Row]:
    def pss(pids: list[int]) -> int:
        return sum(figure(pid, "smaps_rollup", "Pss") for pid in pids)

    time.sleep(2)
    own = rig.own_processes()
    idle, before = pss(own), sleeps(own)
    time.sleep(10)
    yield "wake-ups in 10 s with no task", str(wake_ups(before, sleeps(own))), "", ""
    yield "PSS with no task", f"{pss([rig.supervisor()]) / 1024:.1f} MiB", f"all its processes: {idle / 1024:.1f} MiB", ""

    rig.start_sleepers(1000)
    own = rig.own_processes()
    yield "PSS for each of 1,000 tasks, workers included", f"{(pss(own) - idle) / 1000:.0f} KiB", "", ""
    cpu = sum(map(cpu_seconds, own))
    time.sleep(30)
    yield "CPU with 1,000 sleeping tasks", f"{(sum(map(cpu_seconds, own)) - cpu) / 30:.2%} of a core", "", ""


def flood(rig: Rig) -> Iterator[Row]:
    def zeros(size: str) -> list[str]:
        return ["dd", "if=/dev/zero", "bs=64K", f"count={size}iB", "status=none"]

    # A secret in the environment, so that masking is at work.
    subvisor = Program(rig.subvisor.path, {**rig.env, "API_KEY": "sk-0123456789abcdefghij"})
    ours, cat = interleaved(
        5,
        lambda: subvisor.seconds("run", "--json", "--", *zeros("1G")),
        lambda: rig.program("sh").seconds("-c", f"{' '.join(zeros('1G'))} | cat > $TMPDIR/file; rm $TMPDIR/file"),
    )
    yield against("capture of 1 GiB, of which 64 MiB is kept", ours, "`cat > file`", cat)
    supervisor = rig.supervisor()
    before = figure(supervisor, "status", "VmHWM")
    assert subvisor.json("run", "--", *zeros("10G"))["outputBytes"] == 10 << 30
    after = figure(supervisor, "status", "VmHWM")
    yield "the supervisor's peak RSS after 10 GiB more", f"{after} KiB", f"before: {before} KiB", f"{after / before:.2f}x"


def events(rig: Rig) -> Iterator[Row]:
    def agent(count: int, then: str) -> list[str]:
        file = rig.folder / f"{count}.jsonl"
        with file.open("w") as lines:
            for n in range(count // 4):
                round_of_events = [
                    {"type": "progress", "text": f"Reading file number {n}.\n"},
                    {"type": "tool_call", "id": f"call-{n}", "name": "Read", "input": {"path": f"src/{n}.rs", "limit": 99}},
                    {"type": "tool_result", "id": f"call-{n}", "output": "fn main() {}\n" * 4},
                    {"type": "usage", "inputTokens": 1000, "outputTokens": 50, "costUsd": 0.001},
                ]
                lines.writelines(f"{json.dumps(event)}\n" for event in round_of_events)
        guards = ["--max-tool-calls", "100000000", "--max-cost", "1000000"]
        return [*guards, "--runner", "events", "--", "sh", "-c", f"cat $0; {then}", str(file)]

    def peak_of_worker(count: int) -> int:
        task = rig.start(*agent(count, "sleep 600"))
        while rig.subvisor.json("show", task["id"])["toolCalls"] < count // 4:
            time.sleep(0.05)
        peak = figure(task["workerPid"], "status", "VmHWM")
        rig.subvisor.seconds("stop", "--grace", "0", task["id"])
        return peak

    million = agent(1_000_000, """echo '{"type":"result","text":"done"}'""")
    seconds = statistics.median(rig.subvisor.seconds("run", *million) for _ in range(3))
    yield "1,000,000 agent events", f"{1_000_000 / seconds:,.0f} a second", "", ""
    small, large = peak_of_worker(100_000), peak_of_worker(1_000_000)
    yield "its worker's peak RSS", f"{large} KiB", f"after 100,000: {small} KiB", f"{large / small:.2f}x"

    quiet = [rig.stop_a_tree() for _ in range(100)]
    endless = rig.start(*agent(1_000_000, "while cat $0; do :; done"))
    busy = [rig.stop_a_tree() for _ in range(100)]
    assert rig.subvisor.json("stop", "--grace", "0", endless["id"])["reason"] == "stopped"
    yield against("`stop` of another task meanwhile", busy, "with no flood", quiet)


def recovery(rig: Rig) -> Iterator[Row]:
    def linked_workers(supervisor: int) -> int:
        sockets = Path("/proc/net/unix").read_text().count(f"{rig.folder}/home/supervisor.sock")
        return sockets - 1 if rig.supervisor() != supervisor else 0

    def crash() -> float:
        time.sleep(1)
        supervisor, began = rig.supervisor(), time.perf_counter()
        os.kill(supervisor, signal.SIGKILL)
        while linked_workers(supervisor) < 500:
            time.sleep(0.01)
        assert rig.subvisor.json("status")["tasks"]["running"] == 500
        return time.perf_counter() - began

    rig.start_sleepers(500)
    yield "`kill -9` of the supervisor, until 500 workers are back", milliseconds([crash() for _ in range(5)]), "", ""
