"""Each measurement gives rows of: the work, subvisor's figure, what it is compared with, and the ratio."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from rig import Program, Rig, cpu_seconds, figure, interleaved, milliseconds, ratio, scratch_rig, sleeps, wake_ups
from top_load import top

Row = tuple[str, str, str, str]
# Lets a process that was just started reach its wait.
SETTLE = 0.02


def against(work: str, ours: list[float], name: str, theirs: list[float]) -> Row:
    return work, milliseconds(ours), f"{name}: {milliseconds(theirs)}", f"{ratio(ours, theirs)} the time"


def start(rig: Rig) -> Iterator[Row]:
    with rig.rust_client() as held:
        subvisor, tsp, true = rig.subvisor, rig.tsp, rig.program("/bin/true")
        cli, rust, peer, floor = interleaved(
            500,
            lambda: subvisor.seconds("run", "--", "/bin/true"),
            held,
            lambda: tsp.seconds("-f", "/bin/true"),
            true.seconds,
        )
    yield against("`/bin/true`, command line", cli, "`tsp -f`", peer)
    yield against("`/bin/true`, Rust client", rust, "`tsp -f`", peer)
    yield against("`/bin/true`, Rust client", rust, "a bare spawn", floor)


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
    more = (statistics.median(tool) - statistics.median(rust)) * 1000
    yield "an agent that echoes, MCP `agent`", milliseconds(tool), f"Rust client: {milliseconds(rust)}", f"{more:+.2f} ms"
    yield "`hook` with nothing owed", milliseconds(hooks), "", ""


def sandbox(rig: Rig) -> Iterator[Row]:
    (rig.folder / "work").mkdir()
    run = partial(rig.subvisor.seconds, "run", "--cwd", str(rig.folder / "work"))
    inside, plain = interleaved(500, lambda: run("--sandbox", "--", "/bin/true"), lambda: run("--", "/bin/true"))
    more = (statistics.median(inside) - statistics.median(plain)) * 1000
    yield "`/bin/true` with `--sandbox`", milliseconds(inside), f"without: {milliseconds(plain)}", f"{more:+.2f} ms"


def tsp_job(rig: Rig, *command: str) -> tuple[str, int]:
    job = rig.tsp.text(*command)
    time.sleep(SETTLE)
    return job, int(rig.tsp.text("-p", job))


def kill(rig: Rig) -> Iterator[Row]:
    def until_waiter_returns(waiter: int, program: int) -> float:
        time.sleep(SETTLE)
        began = time.perf_counter()
        os.kill(program, signal.SIGKILL)
        os.waitpid(waiter, 0)
        return time.perf_counter() - began

    def ours() -> float:
        task = rig.start("--", "sleep", "600")
        return until_waiter_returns(rig.subvisor.spawn("wait", task["id"]), task["pid"])

    def theirs() -> float:
        job, pid = tsp_job(rig, "sleep", "600")
        return until_waiter_returns(rig.tsp.spawn("-w", job), pid)

    subvisor, tsp = interleaved(100, ours, theirs)
    yield against("SIGKILL of the program, until a waiting call returns", subvisor, "`tsp -w`", tsp)


def stop_a_tree(rig: Rig) -> float:
    task = rig.start("--", "sh", "-c", "sleep 600 & sleep 600 & wait")
    time.sleep(SETTLE)
    return rig.subvisor.seconds("stop", task["id"])


def stop(rig: Rig) -> Iterator[Row]:
    def theirs() -> float:
        job, _ = tsp_job(rig, "sh", "-c", "sleep 600 & sleep 600 & wait")
        began = time.perf_counter()
        os.waitpid(rig.tsp.spawn("-k", job), 0)
        os.waitpid(rig.tsp.spawn("-w", job), 0)
        return time.perf_counter() - began

    subvisor, tsp = interleaved(100, lambda: stop_a_tree(rig), theirs)
    yield against("`stop` of a tree of 3", subvisor, "`tsp -k`, `tsp -w`", tsp)


def batch(rig: Rig) -> Iterator[Row]:
    def ours(count: int) -> float:
        file = rig.folder / "batch.jsonl"
        file.write_text(f"{json.dumps({'command': ['/bin/true']})}\n" * count)
        return rig.subvisor.seconds("batch", "--jobs", "2", str(file)) / count

    def shell(line: str) -> float:
        return rig.program("sh").seconds("-c", line) / 1000

    small, large, tsp, xargs = interleaved(
        3,
        lambda: ours(1000),
        lambda: ours(10_000),
        lambda: shell("for i in $(seq 1000); do tsp /bin/true; done; tsp -w"),
        lambda: shell("seq 1000 | xargs -P2 -n1 /bin/true"),
    )
    yield against("`batch` of 1,000, 2 at a time, for each task", small, "`tsp`", tsp)
    yield against("`batch` of 1,000, for each task", small, "`xargs -P2`", xargs)
    yield against("`batch` of 10,000, for each task", large, "that of 1,000", small)


def listing(rig: Rig) -> Iterator[Row]:
    rig.program("sh").seconds("-c", f"for i in $(seq 999); do {rig.subvisor.path} run -- true; tsp -f true; done")
    subvisor, tsp = interleaved(100, lambda: rig.subvisor.seconds("list"), lambda: rig.tsp.seconds("-l"))
    yield against("`list` of 1,000", subvisor, "`tsp -l`", tsp)


def history(rig: Rig) -> Iterator[Row]:
    def fill(home: Rig, count: int) -> str:
        """Ten live tasks after `count` old ones, and the id of one of those."""
        home.configure({"taskCleanupDelayMs": "1s", "maxQueued": count})
        file = home.folder / "batch.jsonl"
        file.write_text(f"{json.dumps({'command': ['/bin/true']})}\n" * count)
        home.subvisor.seconds("batch", "--jobs", "4", str(file))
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

    quiet = [stop_a_tree(rig) for _ in range(100)]
    endless = rig.start(*agent(1_000_000, "while cat $0; do :; done"))
    busy = [stop_a_tree(rig) for _ in range(100)]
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


MEASUREMENTS: list[Callable[[Rig], Iterator[Row]]] = [
    start,
    parent,
    sandbox,
    kill,
    stop,
    batch,
    listing,
    history,
    rest,
    flood,
    events,
    recovery,
    top,
]


def main() -> None:
    by_name = {measurement.__name__: measurement for measurement in MEASUREMENTS}
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("build", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(by_name))
    args = parser.parse_args()
    if unknown := set(args.names) - set(by_name):
        parser.error(f"no measurement is called {unknown.pop()}")
    print("| Work | subvisor | Compared with | Ratio |\n|---|---|---|---|")
    for name in args.names or by_name:
        with scratch_rig(args.build.resolve()) as rig:
            for row in by_name[name](rig):
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
