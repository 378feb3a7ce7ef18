"""What an open `top` costs: its own CPU, and what it adds to the supervisor's."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time
from collections.abc import Iterator

from report import Row
from rig import Rig, cpu_seconds, figure

TASKS, BUSY, SECONDS = 500, 40, 20
COLUMNS, LINES = 160, 50
WORK = "repeat 9999 say Reading file {n}. & tool Read src/{n}.rs & usage 4000 200 0.01 & sleep 1s"


def top(rig: Rig) -> Iterator[Row]:
    for n in range(BUSY):
        rig.start("--model", f"model-{n}", "--max-tool-calls", "off", "--agent", "scripted", WORK)
    assert len(rig.start_sleepers(TASKS - BUSY)) == TASKS
    supervisor = rig.supervisor()
    before = cpu_seconds(supervisor)
    time.sleep(SECONDS)
    alone = (cpu_seconds(supervisor) - before) / SECONDS

    for order in ("attention", "cpu"):
        display, line = os.openpty()
        fcntl.ioctl(line, termios.TIOCSWINSZ, struct.pack("4H", LINES, COLUMNS, 0, 0))
        command, env = [rig.subvisor.path, "top", "--sort", order], {**rig.env, "TERM": "xterm"}
        with subprocess.Popen(command, env=env, stdin=line, stdout=line, start_new_session=True) as view:
            try:
                assert b"running" in read_for(display, 2)
                own, served = cpu_seconds(view.pid), cpu_seconds(supervisor)
                assert read_for(display, SECONDS) and view.poll() is None
                own, served = (cpu_seconds(view.pid) - own) / SECONDS, (cpu_seconds(supervisor) - served) / SECONDS
                peak = figure(view.pid, "status", "VmHWM") / 1024
            finally:
                view.terminate()
        os.close(display)
        os.close(line)
        yield (
            f"CPU of `top --sort {order}` and the supervisor, {TASKS} tasks, {BUSY} of them busy",
            f"{own + served:.2%} of a core (`top`: {own:.2%}, {peak:.0f} MiB)",
            f"the supervisor unwatched: {alone:.2%}",
            "",
        )


def read_for(display: int, seconds: float) -> bytes:
    drawn, until = b"", time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        if select.select([display], [], [], left)[0]:
            drawn += os.read(display, 1 << 16)
    return drawn
