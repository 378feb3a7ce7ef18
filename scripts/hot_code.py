"""Prints the functions that everyday calls run, as patterns for supervisor/build.rs.

A copy of the binary gets a breakpoint at each function, and each is taken out when it is first met.
"""

import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = """
subvisor run --runner text --prompt hello -- cat
subvisor run -- /bin/true
subvisor run -- echo hello
id=$(subvisor run --background -- sh -c 'sleep 60 & sleep 60 & wait')
subvisor wait $id &
subvisor list
subvisor stop $id
wait
echo '{"hook_event_name": "Stop"}' | subvisor hook
subvisor status
sleep 2
subvisor shutdown
"""
HIDDEN_VERBS = {b"keeper", b"supervisor", b"worker"}
# From the x86-64 ABI and linux/ptrace.h.
BREAKPOINT, RIP_OFFSET = 0xCC, 16 * 8
TRACEME, PEEKUSER, POKEUSER, CONT, SETOPTIONS = 0, 3, 6, 7, 0x4200
FOLLOW_ALL_AND_KILL_ON_EXIT, WAIT_FOR_THREADS = 0x10001E, 0x40000000

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes, ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long


def functions(binary: Path) -> dict[int, str]:
    """Those with a section of their own, which glibc's lack."""
    link_map = binary.with_suffix(".map").read_text()
    found = re.findall(r"^ *([0-9a-f]+) .*:\(\.text\.(?:unlikely\.)?(\S+)\)$", link_map, re.MULTILINE)
    return {int(address, 16): name for address, name in found}


def load_address(binary: Path) -> int:
    """Where the file's first byte would be, by its segment of code."""
    segments = subprocess.check_output(["readelf", "--segments", "--wide", binary], text=True)
    offset, address = re.findall(r"LOAD +(\S+) +(\S+) .* R E", segments)[0]
    return int(address, 16) - int(offset, 16)


def trace(binary: Path, folder: Path) -> list[str]:
    """The command line's functions first, as it pays for its pages at each call."""
    names, base, original = functions(binary), load_address(binary), binary.read_bytes()
    patched = bytearray(original)
    for address in names:
        patched[address - base] = BREAKPOINT
    (folder / "subvisor").write_bytes(patched)
    (folder / "subvisor").chmod(0o755)

    if os.fork() == 0:
        ptrace(TRACEME, 0, 0, 0)
        os.dup2(2, 1)
        os.execve("/bin/sh", ["sh", "-c", CALLS], {"PATH": f"{folder}:/usr/bin:/bin", "SUBVISOR_HOME": f"{folder}/home"})
    is_hidden: dict[str, bool] = {}
    while True:
        try:
            pid, status = os.waitpid(-1, WAIT_FOR_THREADS)
        except ChildProcessError:
            return sorted(is_hidden, key=lambda name: (is_hidden[name], name))
        if not os.WIFSTOPPED(status):
            continue
        stop, address = os.WSTOPSIG(status), ptrace(PEEKUSER, pid, RIP_OFFSET, 0) - 1
        if status >> 8 == signal.SIGTRAP and address in names:
            hidden = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")[1] in HIDDEN_VERBS
            is_hidden[names[address]] = hidden and is_hidden.get(names[address], True)
            with open(f"/proc/{pid}/mem", "wb", buffering=0) as memory:
                memory.seek(address)
                memory.write(bytes([original[address - base]]))
            ptrace(POKEUSER, pid, RIP_OFFSET, address)
        else:
            ptrace(SETOPTIONS, pid, 0, FOLLOW_ALL_AND_KILL_ON_EXIT)
        ptrace(CONT, pid, 0, 0 if stop in (signal.SIGTRAP, signal.SIGSTOP) else stop)


def pattern(name: str) -> str:
    """Cut short, and without the hashes, which change with each compiler and dependency."""
    return re.sub(r"17h[0-9a-f]{16}E.*|\.\d+$|(?<=^.{100}).+", "*", re.sub(r"Cs[0-9A-Za-z]+_", "Cs*_", name), count=1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(*dict.fromkeys(map(pattern, trace(Path(sys.argv[1]), Path(scratch)))), sep="\n")
