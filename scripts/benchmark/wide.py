"""Every command and MCP tool on a small input, a large one and ten times that, to find what grows faster than its job."""

import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import cache, partial

from report import Row
from rig import Rig, scratch_rig, timed, until

Calls = dict[str, Callable[[], float]]


def compare(
    rig: Rig, what: str, sizes: list[int], prepare: Callable[[Rig, int, Callable[..., float]], Calls]
) -> Iterator[Row]:
    """Each size gets a supervisor of its own. `prepare` gives what to time, and is given a way to call tools."""
    medians: dict[str, list[float]] = {}
    for size in sizes:
        with scratch_rig(rig.build) as own, own.mcp_server("--session", "model") as tool:
            for name, call in prepare(own, size, tool).items():
                samples, enough = [call()], time.monotonic() + 0.3
                while time.monotonic() < enough and len(samples) < 30:
                    samples.append(call())
                medians.setdefault(name, []).append(statistics.median(samples))
    for name, (small, large, largest) in medians.items():
        yield (
            f"{name}; {what}",
            f"{largest * 1000:,.2f} ms",
            f"{large * 1000:,.2f} ms; {small * 1000:,.2f} ms",
            f"{largest / large:.1f}x",
        )


def everyday(rig: Rig, tool: Callable[..., float]) -> Calls:
    """Calls whose job does not depend on what else the supervisor holds."""
    cli = rig.subvisor.seconds
    own = partial(cli, "--session", "model")
    done = rig.subvisor.json("run", "--session", "model", "--agent", "scripted", "checkpoint c")["id"]
    live = rig.start("--session", "model", "--scope", "session", "--agent", "scripted", "repeat 999 receive")["id"]
    calls: Calls = {f"`{verb}`": partial(cli, verb, done) for verb in ("show", "output", "wait", "stop", "events")}
    calls |= {f"`{verb}`": partial(cli, *verb.split()) for verb in ("status", "metrics", "session list", "config show")}
    calls |= {
        f"`{verb}` of another session": partial(own, *verb.split())
        for verb in ("list", "list --all", "events", "join", "turn end")
    }
    calls |= {
        "`show` by a prefix": partial(cli, "show", done[:-1]),
        "`run`": partial(own, "run", "--", "/bin/true"),
        "`continue`": partial(own, "continue", done, "checkpoint c"),
        "`send`": partial(cli, "send", live, "hello"),
        "`set`": partial(cli, "set", live, "timeoutMs=2h"),
        "MCP `task_list`": partial(tool, "task_list"),
        "MCP `task_join`": partial(tool, "task_join"),
        "MCP `task_send`": partial(tool, "task_send", taskId=live, message="hello"),
        "MCP `agent`": partial(tool, "agent", subagent_type="echo", prompt="go"),
        "MCP `task_create`": partial(tool, "task_create", command="true"),
    }
    return calls | {f"MCP `{name}`": partial(tool, name, taskId=done) for name in ("task_output", "task_wait", "task_stop")}


def queued(rig: Rig, count: int, tool: Callable[..., float]) -> Calls:
    file = rig.batch_file(count, ["sleep", "600"])
    began, owner = time.perf_counter(), rig.subvisor.spawn("batch", "--jobs", "1", str(file))
    while rig.subvisor.json("status")["tasks"]["pending"] < count - 1:
        time.sleep(0.002)
    accepted = time.perf_counter() - began
    rig.reap_later(owner)
    # It can be done only once.
    stop_all = cache(partial(rig.subvisor.seconds, "stop", "--all", "--grace", "0"))
    whole: Calls = {
        "`batch`, until accepted": lambda: accepted,
        "`list` of all": partial(rig.subvisor.seconds, "list"),
        "`stop --all`": stop_all,
    }
    return everyday(rig, tool) | whole


def history(rig: Rig, count: int, tool: Callable[..., float]) -> Calls:
    rig.configure({"taskCleanupDelayMs": "1s", "maxQueued": count})
    rig.batch(count, jobs=4)
    time.sleep(2)
    cli = rig.subvisor.seconds
    whole: Calls = {f"`{verb}` of all": partial(cli, *verb.split()) for verb in ("list --all", "events")}
    return {"`list`": partial(cli, "list")} | everyday(rig, tool) | whole | {"`restart`": partial(cli, "restart")}


def owed(rig: Rig, count: int, _: Callable[..., float]) -> Calls:
    """The results of a batch whose owner died before it read any."""
    rig.configure({"maxQueued": count})
    owner = rig.subvisor.spawn("--session", "parent", "batch", "--jobs", "1", str(rig.batch_file(count, ["sleep", "600"])))
    until(lambda: rig.subvisor.json("status")["tasks"]["running"])
    os.kill(owner, signal.SIGKILL)
    rig.reap_later(owner)
    until(lambda: not any(rig.subvisor.json("status")["tasks"].values()))
    # It can be done only once.
    return {"`join --json` of all": cache(partial(rig.subvisor.seconds, "--session", "parent", "join", "--json"))}


def log(rig: Rig, size: int, tool: Callable[..., float]) -> Calls:
    command = ["--session", "model", "--", "sh", "-c", f"yes a line of output | head -c {size}"]
    task, cli = rig.subvisor.json("run", *command)["id"], rig.subvisor.seconds
    return {
        "`run`": partial(cli, "run", *command),
        "`output`": partial(cli, "output", task),
        "`output --json`": partial(cli, "output", "--json", task),
        "MCP `task_output` of the last page": partial(tool, "task_output", taskId=task, offset=size - 100),
    }


def prompt(rig: Rig, size: int, tool: Callable[..., float]) -> Calls:
    text = "a line of prompt\n" * (size // 17)
    (rig.folder / "prompt").write_text(text)
    return {
        "`run --agent`": partial(rig.shell, f"{rig.subvisor.path} run --agent echo - <{rig.folder}/prompt"),
        "MCP `agent`": partial(tool, "agent", subagent_type="echo", prompt=text),
    }


def clients(rig: Rig, count: int, _: Callable[..., float]) -> Calls:
    def at_once(*args: str) -> None:
        command = [rig.subvisor.path, *args]
        calls = [subprocess.Popen(command, env=rig.env, stdout=subprocess.DEVNULL) for _ in range(count)]
        assert all(call.wait() == 0 for call in calls)

    return {
        "`run` by each": partial(timed, lambda: at_once("run", "--", "/bin/true")),
        "`status` by each": partial(timed, lambda: at_once("status")),
    }


def wide(rig: Rig) -> Iterator[Row]:
    yield from compare(rig, "10,000, 1,000 and 10 queued", [10, 1000, 10_000], queued)
    yield from compare(rig, "100,000, 10,000 and 10 in history", [10, 10_000, 100_000], history)
    yield from compare(rig, "10,000, 1,000 and 10 results owed", [10, 1000, 10_000], owed)
    yield from compare(rig, "a log of 64 MiB, 6.4 MiB and 1 KiB", [1024, (64 << 20) // 10, 64 << 20], log)
    yield from compare(rig, "a prompt of 16 MiB, 1.6 MiB and 1 KiB", [1024, (16 << 20) // 10, 16 << 20], prompt)
    yield from compare(rig, "200, 20 and 2 clients", [2, 20, 200], clients)
