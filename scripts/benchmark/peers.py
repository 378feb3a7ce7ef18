"""The peers, each driven through its own command line. What a peer has no command for, it leaves out."""

import json
import os
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rig import SETTLE, TREE, Program, Rig, timed, until, until_waiter_returns

PROGRAMS = ["tsp", "pueue", "pueued", "supervisord", "supervisorctl", "pm2", "parallel", "xargs"]
SUPERVISORD = """
[supervisord]
logfile={folder}/supervisord.log
pidfile={folder}/supervisord.pid
[unix_http_server]
file={folder}/supervisord.sock
[rpcinterface:supervisor]
supervisor.rpcinterface_factory=supervisor.rpcinterface:make_main_rpcinterface
[supervisorctl]
serverurl=unix://{folder}/supervisord.sock
[program:true]
command=/bin/true
numprocs={count}
process_name=%(process_num)d
autostart=false
autorestart=false
startsecs=0
[program:tree]
command=sh -c '{tree}'
autostart=false
startsecs=0
stopasgroup=true
"""


class Spooler:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.tsp = rig, rig.program("tsp")
        self.tsp.seconds("-S", "2")

    def run(self) -> float:
        return self.tsp.seconds("-f", "/bin/true")

    def batch(self, count: int) -> float:
        return self.rig.shell(f"for i in $(seq {count}); do tsp /bin/true; done; tsp -w; tsp -C") / count

    def start(self, *command: str) -> str:
        job = self.tsp.text(*command)
        time.sleep(SETTLE)
        return job

    def kill(self) -> float:
        job = self.start("sleep", "600")
        return until_waiter_returns(self.tsp.spawn("-w", job), int(self.tsp.text("-p", job)))

    def stop(self, tree: str = TREE) -> float:
        job = self.start("sh", "-c", tree)
        return timed(lambda: [os.waitpid(self.tsp.spawn(flag, job), 0) for flag in ("-k", "-w")])

    def lister(self, count: int) -> Callable[[], float]:
        self.rig.shell(f"for i in $(seq {count}); do tsp -f true; done")
        return partial(self.tsp.seconds, "-l")


class Pueue:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.pueue = rig, rig.program("pueue")
        until(lambda: self.pueue.text("status"))
        self.pueue.seconds("parallel", "2")

    def add(self, line: str) -> str:
        return self.pueue.text("add", "--print-task-id", "--", line)

    def run(self) -> float:
        return timed(lambda: self.pueue.seconds("wait", self.add("/bin/true")))

    def batch(self, count: int) -> float:
        return self.rig.shell(f"for i in $(seq {count}); do pueue add /bin/true; done; pueue wait") / count

    def start(self, line: str) -> tuple[str, int]:
        file = self.rig.folder / "pueue-task.pid"
        file.write_text("")
        job = self.add(f"echo $$ >{file}; {line}")
        until(file.read_text)
        time.sleep(SETTLE)
        return job, int(file.read_text())

    def kill(self) -> float:
        job, pid = self.start("exec sleep 600")
        return until_waiter_returns(self.pueue.spawn("wait", job), pid)

    def stop(self, tree: str = TREE) -> float:
        job, _ = self.start(tree)
        return self.pueue.seconds("kill", job)

    def lister(self, count: int) -> Callable[[], float]:
        self.rig.shell(f"for i in $(seq {count}); do pueue add --stashed true; done")
        return partial(self.pueue.seconds, "status")


class Supervisord:
    def __init__(self, rig: Rig) -> None:
        self.control = rig.program("supervisorctl")
        self.config = ["-c", str(rig.folder / "supervisord.conf")]
        until(lambda: "STOPPED" in self.control.text(*self.config, "status", "tree"))

    def run(self) -> float:
        return self.control.seconds(*self.config, "start", "true:0")

    def stop(self) -> float:
        self.control.seconds(*self.config, "start", "tree")
        time.sleep(SETTLE)
        return self.control.seconds(*self.config, "stop", "tree")

    def list(self) -> float:
        return timed(lambda: self.control.text(*self.config, "status"))


class Pm2:
    def __init__(self, rig: Rig) -> None:
        self.rig, self.pm2 = rig, rig.program("pm2")
        self.pm2.seconds("ping")

    def run(self) -> float:
        elapsed = self.pm2.seconds("start", "--no-autorestart", "--name", "true", "/bin/true")
        self.pm2.seconds("delete", "true")
        return elapsed

    def stop(self, tree: str = TREE) -> float:
        self.pm2.seconds("start", "--name", "tree", "/bin/sh", "--", "-c", tree)
        time.sleep(SETTLE)
        elapsed = self.pm2.seconds("stop", "tree")
        self.pm2.seconds("delete", "tree")
        return elapsed

    def batch(self, count: int) -> float:
        apps = [{"name": f"true-{n}", "script": "/bin/true", "autorestart": False} for n in range(count)]
        file = self.rig.folder / "pm2.json"
        file.write_text(json.dumps({"apps": apps}))
        elapsed = self.pm2.seconds("start", str(file))
        self.pm2.seconds("delete", "all")
        return elapsed / count


@contextmanager
def daemon(program: Program, *args: str) -> Iterator[None]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen([program.path, *args], env=program.env, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def spooler(rig: Rig) -> Iterator[Spooler]:
    try:
        yield Spooler(rig)
    finally:
        rig.program("tsp").text("-K")


@contextmanager
def pueue(rig: Rig) -> Iterator[Pueue]:
    with daemon(rig.program("pueued")):
        yield Pueue(rig)


@contextmanager
def supervisord(rig: Rig, count: int = 1, tree: str = TREE) -> Iterator[Supervisord]:
    config = rig.folder / "supervisord.conf"
    config.write_text(SUPERVISORD.format(folder=rig.folder, count=count, tree=tree))
    with daemon(rig.program("supervisord"), "--nodaemon", "-c", str(config)):
        yield Supervisord(rig)


@contextmanager
def pm2(rig: Rig) -> Iterator[Pm2]:
    try:
        yield Pm2(rig)
    finally:
        rig.program("pm2").text("kill")
