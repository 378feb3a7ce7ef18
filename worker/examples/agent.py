"""An `events` agent that counts the lines of the files that its prompt names.

subvisor run --runner events --prompt 'README.md Cargo.toml' -- python3 worker/examples/agent.py
"""

import json
import os
import sys
import threading
from pathlib import Path


def emit(kind: str, **fields: object) -> None:
    print(json.dumps({"type": kind, **fields}), flush=True)


def exit_on_cancel() -> None:
    for line in sys.stdin:
        if json.loads(line)["type"] == "cancel":
            os._exit(0)


def main() -> None:
    start = json.loads(sys.stdin.readline())
    listener = threading.Thread(target=exit_on_cancel)
    listener.start()
    # After `subvisor continue`, this is the last run's checkpoint.
    total = int(start["resume"] or 0)
    try:
        for number, path in enumerate(start["prompt"].split()):
            emit("tool_call", id=str(number), name="read", input={"path": path})
            lines = Path(path).read_bytes().count(b"\n")
            emit("tool_result", id=str(number), output=f"{lines} lines")
            total += lines
            emit("checkpoint", resume=str(total))
        emit("result", text=f"{total} lines so far")
    except OSError as error:
        emit("error", message=str(error), retryable=False)
    # subvisor closes stdin after a result or an error.
    listener.join()


if __name__ == "__main__":
    main()
