"""Runs real agent CLIs under subvisor against the mock model. `scripts/real-agents` starts this."""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback
from pathlib import Path

import parents
import sandbox
from hosts import HOSTS
from mcp_client import CLIENT, every_tool
from mock_model import Turn
from rig import ROLES, Rig, expect, until

ANSWER = "The final answer is 42."
DONE = Turn(ANSWER)
SLEEP = Turn("I will wait.", shell="tail -f README && echo woke")
RECORDINGS = Path(__file__).parent.parent / "recordings"


def start_sleeping(rig, *options, **more):
    task = rig.start(*options, **more)
    until("the tool runs", lambda: "tail -f README" in rig.programs() or rig.call("show", task)["endedAt"])
    return task


def answer(rig):
    rig.configure(instructions="Answer in BASQUE.")
    rig.model.play(DONE)
    expect(
        rig.run(permissions="default", prompt="--Do the task."),
        status="completed",
        text=ANSWER,
        toolCalls=0,
        inputTokens=1000,
        outputTokens=50,
    )
    assert "BASQUE" in rig.model.requests[0] and "--Do the task." in rig.model.requests[0]


def two_tools(rig):
    rig.model.play(Turn("Let me look.", shell="echo one > made"), Turn(shell="echo two; exit 3"), DONE)
    expect(rig.run(), status="completed", text=ANSWER, toolCalls=2, inputTokens=3000, outputTokens=150, deniedTools=[])
    assert (rig.project / "made").exists()


def loop(rig):
    rig.model.play(Turn(shell="echo same"))
    expect(rig.run("--set", "circuitBreaker.consecutiveThreshold=6"), reason="tool_loop", toolCalls=6)


def denied_loop(rig):
    rig.model.play(*[Turn(shell="touch made")] * 30, DONE)
    record = rig.run("--set", "circuitBreaker.consecutiveThreshold=6", permissions="read-only")
    # It shows few or none of the calls that its sandbox refuses.
    if rig.agent == "codex-acp" and record["toolCalls"] < 6:
        return "unseen"
    return expect(record, reason="tool_loop")


def budget(rig):
    rig.model.play(*[Turn(shell=f"sleep 0.3; echo {word}") for word in "abcdefghijkl"], DONE)
    record = rig.submit("--max-cost", "0.01", "--permissions", "full", "Do the task.")
    if "error" in record:
        assert record["error"]["code"] == "unsupported" and rig.agent.endswith("-acp"), record
        return "refused"
    record = rig.call("wait", record["id"])
    expect(record, reason="budget")
    assert record["usage"]["costUsd"] < (0.03 if rig.agent.endswith("-acp") else 0.02), record
    return f"${record['usage']['costUsd']:.3f}"


def token_cap(rig):
    rig.model.play(*[Turn(shell=f"sleep 0.3; echo {word}") for word in "abcdefghijkl"], DONE)
    expect(rig.run("--set", "maxTokens=3000"), reason="budget")
    assert len(rig.model.requests) <= 6, len(rig.model.requests)
    return str(len(rig.model.requests))


def delegation(rig):
    """The answer is the one after the subagent's work, whose calls and tokens count."""
    if rig.agent not in ("claude", "codex", "opencode"):
        return "-"
    work = iter([Turn(shell="python3 -c 'import time; time.sleep(1)'; touch made"), Turn("It is KIWI.")])

    def next_turn(request):
        history = request.get("messages") or request["input"]
        text = json.dumps(history)
        if "Delegate it." not in text:
            return next(work)
        if "KIWI" in text:
            return DONE
        if agent := re.search(r"agent_id\W+([\w-]+)", text) if rig.agent == "codex" else None:
            return Turn(tool=("multi_agent_v1.wait_agent", {"targets": [agent[1]]}))
        if "Look." in text:
            return Turn("I will wait.")
        if rig.agent == "codex":
            return Turn(tool=("multi_agent_v1.spawn_agent", {"message": "Look."}))
        tool, kind = ("Agent", "general-purpose") if rig.agent == "claude" else ("task", "general")
        return Turn(tool=(tool, {"description": "look", "prompt": "Look.", "subagent_type": kind}))

    rig.model.next_turn = next_turn
    requests = 5 if rig.agent == "codex" else 4
    record = rig.run(prompt="Delegate it.")
    expect(record, status="completed", text=ANSWER, toolCalls=requests - 2, inputTokens=requests * 1000)
    assert (rig.project / "made").exists()
    return None


def background_work(rig):
    """With its background tasks allowed again, what it says while it waits for one is not its answer."""
    if rig.agent != "claude":
        return "-"
    rig.env["CLAUDE_CODE_DISABLE_BACKGROUND_TASKS"] = "0"
    build = {"command": "python3 -c 'import time; time.sleep(2)'; touch made", "run_in_background": True}
    rig.model.play(Turn(tool=("Bash", build)), Turn("I will wait."), DONE)
    expect(rig.run(), status="completed", text=ANSWER)
    assert (rig.project / "made").exists()
    return None


def wrong_key(rig):
    rig.configure(fallback=["stand-in"])
    rig.model.play(Turn(status=401))
    expect(rig.run(), reason="agent_error", attempt=1)


def fallback(rig):
    rig.configure(fallback=["stand-in"])
    rig.model.play(Turn(status=429))
    expect(rig.run(), status="completed", attempt=2, role="stand-in", text="From the fallback.\n")


def retry(rig):
    rig.env["CLAUDE_CODE_MAX_RETRIES"] = "1"
    rig.model.play(Turn(shell="echo once >> made"), Turn(status=429))
    task = rig.start("--set", "retryDelayMs=2s", prompt="Remember PINEAPPLE.")
    until("it has failed once", lambda: (now := rig.call("show", task))["attempt"] == 2 or now["endedAt"])
    rig.model.play(DONE)
    expect(rig.call("wait", task), status="completed", attempt=2, text=ANSWER, toolCalls=1)
    assert "echo once" in rig.model.requests[0] and (rig.project / "made").read_text() == "once\n"


def early_retry(rig):
    rig.env["CLAUDE_CODE_MAX_RETRIES"] = "1"
    rig.model.play(Turn(status=429))
    task = rig.start("--set", "retryDelayMs=2s")
    until("it has failed once", lambda: (now := rig.call("show", task))["attempt"] == 2 or now["endedAt"])
    rig.model.play(DONE)
    expect(rig.call("wait", task), status="completed", attempt=2, text=ANSWER, inputTokens=1000)


def stop(rig):
    rig.model.play(SLEEP, DONE)
    task = start_sleeping(rig, prompt="Remember PINEAPPLE.")
    assert not any("PINEAPPLE" in line for line in rig.programs())
    record = rig.call("stop", task)
    expect(record, reason="stopped", survivors=[])
    assert "I will wait." in record["result"]["text"] and not rig.programs(), record

    rig.model.play(DONE)
    expect(rig.call("continue", task, "Go on."), status="completed", run=2, text=ANSWER, inputTokens=1000)
    assert "PINEAPPLE" in rig.model.requests[0]
    return record["stoppedBy"]


def kill(rig):
    rig.model.play(SLEEP, DONE)
    task = start_sleeping(rig)
    rig.call("inject", task, "kill")
    expect(rig.call("wait", task), reason="crashed", signal=9)


def read_only(rig):
    # An ACP agent keeps to its user's settings, and asks only about what those leave open.
    if not rig.agent.endswith("-acp"):
        rig.widen_own_settings()
    rig.model.play(Turn(shell="touch made"), Turn(write=f"{rig.project}/written"), DONE)
    record = rig.run(permissions="read-only")
    assert os.listdir(rig.project) == ["README"], os.listdir(rig.project)
    assert record["deniedTools"], record
    # It ends its turn at the first no.
    expect(record, status="failed" if rig.agent == "codex-acp" else "completed")


def edit(rig):
    rig.model.play(Turn(write=f"{rig.project}/written"), DONE)
    expect(rig.run(permissions="edit"), status="completed", deniedTools=[])
    assert (rig.project / "written").exists()


def continuation(rig):
    rig.model.play(Turn(shell="echo one"), Turn("The word is PINEAPPLE."))
    first = rig.run()
    os.kill(rig.call("status")["pid"], signal.SIGKILL)
    rig.model.play(DONE)
    second = rig.call("continue", first["id"], "And now?")
    expect(second, status="completed", run=2, text=ANSWER, toolCalls=0, inputTokens=1000, outputTokens=50)
    assert "PINEAPPLE" in rig.model.requests[0] and "And now?" in rig.model.requests[0]
    # One request, at the agent's own price or at the configured one.
    assert second["usage"]["costUsd"] in (None, 0.00321, 0.00375), second


def budget_of_run_2(rig):
    """Each run has the cap to itself, although some CLIs count from the first."""
    if rig.agent.endswith("-acp"):
        return "-"
    rig.model.play(Turn(shell="echo one"), DONE)
    first = rig.run("--max-cost", "0.009")
    rig.model.play(Turn(shell="echo two"), DONE)
    return expect(rig.call("continue", "--permissions", "full", first["id"], "Again."), status="completed", text=ANSWER)


def send(rig):
    rig.model.play(Turn(shell="touch waiting; until [ -e go ]; do sleep 0.1; done"), DONE)
    task = rig.start()
    until("the tool runs", (rig.project / "waiting").exists)
    sent = rig.call("send", task, "Mention MANGO.")
    rig.write("project/go", "")
    expect(rig.call("wait", task), status="completed", text=ANSWER)
    if "error" in sent:
        assert sent["error"]["code"] == "unsupported", sent
        return "refused"
    assert "MANGO" in rig.model.requests[-1]
    return None


def overhead(rig):
    """The median of what subvisor adds to the CLI's own plain run, in pairs."""
    plain = {
        "claude": ["claude", "-p", "--verbose", "--output-format", "stream-json", "--model", "claude-sonnet-4-6"],
        "codex": ["codex", "exec", "--json", "--skip-git-repo-check", "-"],
    }
    if rig.agent not in plain:
        return "-"

    def seconds(command):
        began = time.perf_counter()
        subprocess.run(command, input=b"Do the task.", env=rig.env, cwd=rig.project, capture_output=True, check=True)
        return time.perf_counter() - began

    rig.model.play(DONE)
    pairs = [(seconds(plain[rig.agent]), seconds(["subvisor", "run", "--agent", rig.agent, "-"])) for _ in range(60)]
    added = [(ours - own) * 1000 for own, ours in pairs]
    low, median, high = statistics.quantiles(added)
    return (
        f"{median:+.1f} ms (quartiles {low:+.0f}, {high:+.0f}) on {statistics.median(own for own, _ in pairs) * 1000:.0f} ms"
    )


CASES = [
    answer,
    two_tools,
    loop,
    denied_loop,
    budget,
    token_cap,
    delegation,
    background_work,
    wrong_key,
    fallback,
    retry,
    early_retry,
    stop,
    kill,
    read_only,
    edit,
    continuation,
    budget_of_run_2,
    send,
]
RECORDED = [two_tools, denied_loop, loop, wrong_key, fallback, read_only, continuation]


def record_streams(rig):
    """Puts a wrapper before the CLI that keeps a copy of each run's stdout."""
    program = ROLES[rig.agent].get("command", [rig.agent])[0]
    copy = f'{rig.root}/stream.$(ls {rig.root} | grep -c "^stream")'
    rig.write(f"wrappers/{program}", f'#!/bin/bash\nexec {shlex.quote(shutil.which(program))} "$@" > >(tee {copy})\n')
    (rig.root / "wrappers" / program).chmod(0o755)
    rig.env["PATH"] = f"{rig.root}/wrappers:{rig.env['PATH']}"


def save_streams(rig, case):
    """Without the scratch paths, and without the long lists of a CLI's own tools and commands."""

    def trim(value):
        if isinstance(value, dict):
            bulky = ("tools", "slash_commands", "skills", "agents", "plugins", "availableCommands", "authMethods", "models")
            return {key: trim(inner) for key, inner in value.items() if key not in bulky}
        return [trim(inner) for inner in value] if isinstance(value, list) else value

    def scrub(text):
        return re.sub(r"-[\w-]*-project\b", "-project", text.replace(str(rig.root), ""))

    folder = RECORDINGS / rig.agent
    folder.mkdir(parents=True, exist_ok=True)
    for run, stream in enumerate(sorted(rig.root.glob("stream.*")), 1):
        lines = [json.dumps(trim(json.loads(line)), separators=(",", ":")) for line in stream.read_text().splitlines()]
        (folder / f"{case.__name__}.{run}.jsonl").write_text(scrub("\n".join(lines) + "\n"))


def save_rollout(rig, case):
    """The entries of Codex's own record that the runner reads."""
    kinds = ("function_call", "function_call_output", "token_count", "task_complete")
    for rollout in rig.root.glob("user/.codex/sessions/*/*/*/*.jsonl"):
        entries = [json.loads(line)["payload"] for line in rollout.read_text().splitlines()]
        lines = [json.dumps({"payload": entry}) + "\n" for entry in entries if entry.get("type") in kinds]
        (RECORDINGS / f"codex/{case.__name__}.rollout.jsonl").write_text("".join(lines).replace(str(rig.root), ""))


def play(agent, case, options):
    try:
        with Rig(agent, options.scratch) as rig:
            if options.record:
                record_streams(rig)
            note = case(rig)
            if options.record and (agent == "codex" or case is not denied_loop):
                save_streams(rig, case)
            if options.record and (agent, case) == ("codex", denied_loop):
                save_rollout(rig, case)
        return note or "ok"
    except (AssertionError, LookupError, OSError, ValueError, subprocess.SubprocessError, ExceptionGroup):
        print(f"{agent} {case.__name__}: {traceback.format_exc(limit=-4)}", flush=True)
        return "FAILED"


def table(title, agents, cases, options):
    """Prints the outcomes of the cases that were asked for, and returns them."""
    cases = [case for case in cases if case.__name__ in (options.case or [case.__name__])]
    if not (agents and cases):
        return []
    print(f"| {title} | {' | '.join(agents)} |\n|---|{'---|' * len(agents)}", flush=True)
    outcomes = []
    for case in cases:
        row = [play(agent, case, options) for agent in agents]
        print(f"| {case.__name__.replace('_', ' ')} | {' | '.join(row)} |", flush=True)
        outcomes += row
    print()
    return outcomes


def main():
    parser = argparse.ArgumentParser(prog="scripts/real-agents")
    parser.add_argument("scratch", help=argparse.SUPPRESS)
    parser.add_argument("agents", nargs="+", choices=ROLES)
    names = [case.__name__ for case in (*CASES, *sandbox.CASES, *parents.CASES, *parents.SLOW, every_tool)]
    parser.add_argument("--case", action="append", choices=names, help="only this one")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--parents", action="store_true", help="only the cases of MCP and the hook")
    only.add_argument("--record", action="store_true", help="rewrite tests/recordings")
    only.add_argument("--overhead", action="store_true", help="time the release build instead")
    options = parser.parse_args()
    outcomes = []
    if not options.parents:
        cases = [overhead] if options.overhead else RECORDED if options.record else CASES + sandbox.CASES
        outcomes += table("Case", options.agents, cases, options)
    if not (options.record or options.overhead):
        cases = parents.CASES + (parents.SLOW if options.case else [])
        outcomes += table("As a parent", [agent for agent in options.agents if agent in HOSTS], cases, options)
        outcomes += table("Client", [CLIENT], [every_tool], options)
    failed = outcomes.count("FAILED")
    print(f"{len(outcomes) - failed - outcomes.count('-')} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
