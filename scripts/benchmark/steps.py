"""Where the time of a `run` and of a batch goes, from the kernel's trace. Needs `perf`, and the right to use it on all cores."""

import os
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import peers
from report import Row, against
from rig import Rig, interleaved

WORKER = "subvisor-worker"
FORK, SEND, EXIT, REAPED = "sched_process_fork", "sys_enter_sendmsg", "sched_process_exit", "sys_exit_wait4"
TRACEPOINTS = f"sched:{FORK},syscalls:{SEND},sched:{EXIT},syscalls:{REAPED}"
STEPS = [
    "the caller's fork and exec, and the command line's start, until it sends its call",
    "the supervisor identifies the caller and plans the task",
    "the first commit, until the worker forks",
    "the program's exec, run and exit, until the worker reports",
    "the second commit, until the command line has written the result",
    "the third commit, until the command line exits",
    "its exit, until the caller knows",
]


@dataclass
class Event:
    who: str
    pid: int
    at: float
    what: str


def trace(rig: Rig, rounds: int, *contenders: Callable[[], float]) -> tuple[list[list[float]], list[Event]]:
    file = rig.folder / "perf.data"
    record = ["perf", "record", "--quiet", "--all-cpus", "--mmap-pages=16M", "--output", str(file), "--event", TRACEPOINTS]
    # Its child speaks once the recording has begun, and ends it by leaving.
    with subprocess.Popen([*record, "sh", "-c", "echo; read -r _"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as perf:
        assert perf.stdout and perf.stdout.readline(), "perf may not trace all cores here"
        samples = interleaved(rounds, *contenders)
    text = subprocess.check_output(["perf", "script", "--input", str(file), "--fields", "comm,pid,time,event"], text=True)
    rows = re.findall(r"^ *(.+?) +(\d+) +([\d.]+): +\w+:(\w+):", text, re.MULTILINE)
    return samples, [Event(who, int(pid), float(at), what) for who, pid, at, what in rows]


def marks(events: list[Event], supervisor: int) -> list[float]:
    """The moments between the steps of one `run`, whose events these are."""

    def times(what: str, of: Callable[[Event], bool]) -> list[float]:
        return [event.at for event in events if event.what == what and of(event)]

    def is_client(event: Event) -> bool:
        return event.who == "subvisor" and event.pid != supervisor

    def is_worker(event: Event) -> bool:
        return event.who == WORKER

    calls, replies = times(SEND, is_client), times(SEND, lambda event: event.pid == supervisor)
    # The supervisor's first message is its greeting, and its second the job.
    return [
        events[0].at,
        calls[0],
        replies[1],
        times(FORK, is_worker)[0],
        times(SEND, is_worker)[-1],
        calls[-1],
        times(EXIT, is_client)[0],
        times(REAPED, lambda event: event.pid == events[0].pid)[0],
    ]


def one_run(rig: Rig, tsp: peers.Spooler) -> Iterator[Row]:
    supervisor = rig.supervisor()
    (whole, theirs), events = trace(rig, 1000, partial(rig.subvisor.seconds, "run", "--", "/bin/true"), tsp.run)
    forks = [place for place, event in enumerate(events) if event.what == FORK and event.pid == os.getpid()]
    runs = [marks(events[first:end], supervisor) for first, end in zip(forks[::2], forks[1::2], strict=True)]
    yield against("`run -- /bin/true`", whole, "task-spooler", theirs)
    for place, step in enumerate(STEPS):
        yield against(step, [run[place + 1] - run[place] for run in runs], "task-spooler", theirs)


def one_slot(rig: Rig, tsp: peers.Spooler) -> Iterator[Row]:
    samples, events = trace(rig, 5, partial(rig.batch, 1000), partial(tsp.batch, 1000))
    whole, theirs = ([2 * time for time in each] for each in samples)
    running: dict[int, float] = {}
    free: list[float] = []
    programs, gaps = [], []
    for event in (event for event in events if event.who == WORKER):
        if event.what == FORK:
            running[event.pid] = event.at
            gaps += [event.at - free.pop(0)] if free else []
        elif event.what == SEND and event.pid in running:
            programs.append(event.at - running.pop(event.pid))
            free.append(event.at)
    yield against("a task of a batch, in one of two slots", whole, "task-spooler", theirs)
    yield against(STEPS[3], programs, "task-spooler", theirs)
    yield against("the commit of its end and of the next task's worker, until that forks", gaps, "task-spooler", theirs)


def steps(rig: Rig) -> Iterator[Row]:
    if not shutil.which("perf"):
        raise SystemExit("bench: perf is missing")
    with peers.spooler(rig) as tsp:
        yield from one_run(rig, tsp)
        yield from one_slot(rig, tsp)
