"""The same work by subvisor and by its peers, in turns."""

import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial

import peers
from report import Race, Row, against
from rig import SETTLE, Rig, in_turns, interleaved, read_proc, until_waiter_returns


def start(rig: Rig) -> Iterator[Row | Race]:
    with (
        rig.rust_client() as held,
        peers.spooler(rig) as tsp,
        peers.pueue(rig) as pueue,
        peers.supervisord(rig) as supervisord,
        peers.pm2(rig) as pm2,
    ):
        samples = in_turns(
            {
                "subvisor": (1000, partial(rig.subvisor.seconds, "run", "--", "/bin/true")),
                "subvisor, Rust client": (1000, held),
                "task-spooler": (1000, tsp.run),
                "GNU parallel": (20, partial(rig.program("parallel").seconds, "-N0", "/bin/true", ":::", "1")),
                "pm2": (20, pm2.run),
                "supervisord": (20, supervisord.run),
                "pueue": (5, pueue.run),
                "floor: a bare spawn": (1000, rig.program("/bin/true").seconds),
            }
        )
    yield Race("`/bin/true`, start to result", samples)


def batch(rig: Rig) -> Iterator[Row | Race]:
    with peers.spooler(rig) as tsp, peers.pueue(rig) as pueue, peers.pm2(rig) as pm2:
        samples = in_turns(
            {
                "subvisor": (7, partial(rig.batch, 1000)),
                "task-spooler": (7, partial(tsp.batch, 1000)),
                "GNU parallel": (3, lambda: rig.shell("seq 1000 | parallel -j2 -N0 /bin/true") / 1000),
                "pm2, of 30": (1, partial(pm2.batch, 30)),
                "pueue, of 30": (1, partial(pueue.batch, 30)),
                "floor: xargs": (7, lambda: rig.shell("seq 1000 | xargs -P2 -n1 /bin/true") / 1000),
            }
        )
        yield Race("a batch of 1,000, 2 at a time, for each task", samples)
        ours, theirs = interleaved(3, partial(rig.batch, 10_000), partial(tsp.batch, 10_000))
    yield against("a batch of 10,000, for each task", ours, "task-spooler", theirs)


def kill(rig: Rig) -> Iterator[Row | Race]:
    def ours() -> float:
        task = rig.start("--", "sleep", "600")
        return until_waiter_returns(rig.subvisor.spawn("wait", task["id"]), task["pid"])

    with peers.spooler(rig) as tsp, peers.pueue(rig) as pueue:
        samples = in_turns({"subvisor": (200, ours), "task-spooler": (200, tsp.kill), "pueue": (5, pueue.kill)})
        yield Race("SIGKILL, until a waiting call returns", samples)
        rig.start_sleepers(500)
        busy, theirs = interleaved(200, ours, tsp.kill)
    yield against("SIGKILL, until a waiting call returns, with 500 tasks running", busy, "task-spooler", theirs)


def stop(rig: Rig) -> Iterator[Row | Race]:
    with peers.spooler(rig) as tsp:
        with peers.pueue(rig) as pueue, peers.supervisord(rig) as supervisord, peers.pm2(rig) as pm2:
            others = {"pueue": (10, pueue.stop), "supervisord": (10, supervisord.stop), "pm2": (10, pm2.stop)}
            samples = in_turns({"subvisor": (200, rig.stop_a_tree), "task-spooler": (200, tsp.stop), **others})
        yield Race("stop of a tree of 3", samples)

    def among(count: int) -> float:
        strangers = [subprocess.Popen(["sleep", "600"]) for _ in range(count)]
        try:
            time.sleep(10 * SETTLE)
            return statistics.median(rig.stop_a_tree() for _ in range(30))
        finally:
            for stranger in strangers:
                stranger.kill()
                stranger.wait()

    crowded, alone = interleaved(5, partial(among, 1000), partial(among, 0))
    yield against("stop of a tree of 3, among 1,000 other processes", crowded, "with none", alone)


def escape(rig: Rig) -> Iterator[Row | Race]:
    file = rig.folder / "daemon.pid"
    tree = f"(setsid sleep 600 & echo $! >{file}); sleep 600"

    def fate(stop: Callable[[], float]) -> str:
        file.unlink(missing_ok=True)
        stop()
        time.sleep(1)
        pid = int(file.read_text())
        if not read_proc(pid, "cmdline").startswith("sleep\x00600"):
            return "gone"
        os.kill(pid, signal.SIGKILL)
        return "alive"

    with (
        peers.spooler(rig) as tsp,
        peers.pueue(rig) as pueue,
        peers.supervisord(rig, tree=tree) as supervisord,
        peers.pm2(rig) as pm2,
    ):
        others: dict[str, Callable[[], float]] = {
            "task-spooler": partial(tsp.stop, tree),
            "pueue": partial(pueue.stop, tree),
            "supervisord": supervisord.stop,
            "pm2": partial(pm2.stop, tree),
        }
        theirs = ", ".join(f"{name}: {fate(stop)}" for name, stop in others.items())
    yield "a daemon that the task left, 1 s after a stop", fate(partial(rig.stop_a_tree, tree)), theirs, ""


def listing(rig: Rig) -> Iterator[Row | Race]:
    rig.batch(999)
    with peers.spooler(rig) as tsp, peers.pueue(rig) as pueue, peers.supervisord(rig, 999) as supervisord:
        ours = partial(rig.subvisor.seconds, "list")
        others = {"pueue": (20, pueue.lister(1000)), "supervisord": (10, supervisord.list)}
        yield Race("list of 1,000", in_turns({"subvisor": (200, ours), "task-spooler": (200, tsp.lister(1000)), **others}))
