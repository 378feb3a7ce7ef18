"""Running and timing programs in a scratch folder."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

QUIET = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in (0, 1, 2)]
# Lets a process that was just started reach its wait.
SETTLE = 0.02
TREE = "sleep 600 & sleep 600 & wait"


@dataclass
class Program:
    path: str
    env: dict[str, str]

    def spawn(self, *args: str) -> int:
        return os.posix_spawn(self.path, [self.path, *args], self.env, file_actions=QUIET)

    def seconds(self, *args: str) -> float:
        began = time.perf_counter()
        _, status = os.waitpid(self.spawn(*args), 0)
        elapsed = time.perf_counter() - began
        if status != 0:
            raise RuntimeError(f"{self.path} {' '.join(args)} ended with status {status}")
        return elapsed

    def text(self, *args: str) -> str:
        command = [self.path, *args]
        return subprocess.run(command, env=self.env, capture_output=True, text=True, check=False).stdout.strip()

    def json(self, *args: str) -> Any:
        return json.loads(self.text("--json", *args))


@dataclass
class Rig:
    folder: Path
    build: Path
    env: dict[str, str]
    children: list[int] = field(default_factory=list)

    def program(self, name: str) -> Program:
        return Program(shutil.which(name) or name, self.env)

    @property
    def subvisor(self) -> Program:
        return Program(str(self.build / "subvisor"), self.env)

    def shell(self, line: str) -> float:
        return self.program("sh").seconds("-c", line)

    def reap_later(self, pid: int) -> None:
        self.children.append(pid)

    def batch_file(self, count: int, command: list[str]) -> Path:
        file = self.folder / "batch.jsonl"
        file.write_text(f"{json.dumps({'command': command})}\n" * count)
        return file

    def batch(self, count: int, jobs: int = 2) -> float:
        """The time for each task."""
        return self.subvisor.seconds("batch", "--jobs", str(jobs), str(self.batch_file(count, ["/bin/true"]))) / count

    def stop_a_tree(self, tree: str = TREE) -> float:
        task = self.start("--", "sh", "-c", tree)
        time.sleep(SETTLE)
        return self.subvisor.seconds("stop", task["id"])

    def configure(self, limits: dict[str, Any]) -> None:
        roles = {"echo": {"runner": "text", "command": ["/bin/cat"]}}
        config = {"background_task": {"maxRunning": 2000, **limits}, "agents": roles}
        (self.folder / "home/config.jsonc").write_text(json.dumps(config))

    def start(self, *args: str) -> Any:
        """The record of a task that is started in the background."""
        return self.subvisor.json("run", "--background", *args)

    @contextmanager
    def conversation(self, *command: str) -> Iterator[Callable[[str], str]]:
        """Gives a function that sends the program a line and reads one."""
        with subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as program:

            def ask(line: str) -> str:
                assert program.stdin and program.stdout
                print(line, file=program.stdin, flush=True)
                return program.stdout.readline()

            yield ask

    @contextmanager
    def rust_client(self, *role: str) -> Iterator[Callable[[], float]]:
        with self.conversation(str(self.build / "examples/round_trips"), *role) as ask:
            yield lambda: float(ask(""))

    @contextmanager
    def mcp_server(self, *options: str) -> Iterator[Callable[..., float]]:
        """Gives a function that times a call of a tool with these arguments."""
        numbers = itertools.count()
        with self.conversation(self.subvisor.path, "mcp", *options) as ask:

            def request(method: str, params: dict[str, Any]) -> float:
                line = json.dumps({"jsonrpc": "2.0", "id": next(numbers), "method": method, "params": params})
                began = time.perf_counter()
                reply = ask(line)
                elapsed = time.perf_counter() - began
                assert not json.loads(reply)["result"].get("isError"), reply
                return elapsed

            client = {"name": "bench", "version": "1"}
            request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
            yield lambda tool, **arguments: request("tools/call", {"name": tool, "arguments": arguments})

    def supervisor(self) -> int:
        return int(self.subvisor.json("status")["pid"])

    def start_sleepers(self, count: int) -> list[Any]:
        ids = [self.start("--", "sleep", "600")["id"] for _ in range(count)]
        self.subvisor.seconds("wait", "--until", "running", *ids)
        return list(self.subvisor.json("list", "--status", "running"))

    def own_processes(self) -> list[int]:
        """The keeper, the supervisor, the nursery and the workers."""
        home = self.env["SUBVISOR_HOME"].encode()
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
        return [pid for pid in pids if home in read_proc(pid, "cmdline").encode().split(b"\0")]


@contextmanager
def scratch_rig(build: Path) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "home").mkdir()
        # pm2 needs the node that it was installed with.
        folders = dict.fromkeys(
            ["/usr/bin", "/bin", *(str(Path(path).parent) for path in map(shutil.which, ["node", "pueue"]) if path)]
        )
        env = {
            "PATH": ":".join(folders),
            "HOME": name,
            "TMPDIR": name,
            "SUBVISOR_HOME": f"{name}/home",
            "TS_SOCKET": f"{name}/tsp",
        }
        rig = Rig(folder, build, env)
        rig.configure({})
        try:
            rig.subvisor.seconds("run", "--", "/bin/true")
            yield rig
        finally:
            rig.subvisor.text("shutdown")
            for child in rig.children:
                os.waitpid(child, 0)


def read_proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""


def figure(pid: int, file: str, field: str) -> int:
    """The sum of the lines of /proc/PID/FILE that begin with FIELD."""
    return sum(int(line.split()[1]) for line in read_proc(pid, file).splitlines() if line.startswith(f"{field}:"))


def sleeps(pids: list[int]) -> dict[str, int]:
    """How often each thread has gone to sleep."""
    threads = [(pid, f"task/{thread}") for pid in pids for thread in os.listdir(f"/proc/{pid}/task")]
    return {thread: figure(pid, f"{thread}/status", "voluntary_ctxt_switches") for pid, thread in threads}


def wake_ups(before: dict[str, int], after: dict[str, int]) -> int:
    """A thread that has ended woke up at least once."""
    return sum(count - before.get(thread, 0) for thread, count in after.items()) + len(before.keys() - after.keys())


def cpu_seconds(pid: int) -> float:
    """From the process's CPU clock, which has its ended threads too."""
    return time.clock_gettime(~pid << 3 | 2)


def in_turns(contenders: dict[str, tuple[int, Callable[[], float]]]) -> dict[str, list[float]]:
    """Each contender's samples, as many as it asks for. They take turns, so that a busy moment costs them all."""
    turns = sorted(
        (n / count, place, name) for place, (name, (count, _)) in enumerate(contenders.items()) for n in range(count)
    )
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _, _, name in turns:
        samples[name].append(contenders[name][1]())
    return samples


def interleaved(rounds: int, *contenders: Callable[[], float]) -> list[list[float]]:
    return list(in_turns({str(place): (rounds, contender) for place, contender in enumerate(contenders)}).values())


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def until(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.01)


def until_waiter_returns(waiter: int, program: int) -> float:
    time.sleep(SETTLE)
    began = time.perf_counter()
    os.kill(program, signal.SIGKILL)
    os.waitpid(waiter, 0)
    return time.perf_counter() - began
