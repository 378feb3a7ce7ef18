"""A real CLI as the parent, set up as a user would, and run headless or in a terminal."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mock_model import Turn
from rig import ROLES, Rig, until
from seat import PATIENCE, Seat

HOSTS = ["claude", "codex", "opencode", "gemini"]
# What lets each use its shell and start tasks with nobody to ask.
OPTIONS = {
    "claude": ["--allowedTools", "Bash,mcp__subvisor", "--permission-mode", "default"],
    "codex": ["-s", "danger-full-access"],
    "gemini": ["--approval-mode", "yolo"],
    "opencode": [],
}
HEADLESS = {"claude": ["-p"], "codex": ["exec", "--skip-git-repo-check"], "gemini": ["-p"], "opencode": ["run"]}
# Codex's shared server takes seconds to install, so only one case has it.
INTERACTIVE = {"claude": [], "codex": ["--no-daemon"], "gemini": ["-i"]}
PROMPT = re.compile(r"^ ?[❯›*>]\s.*", re.MULTILINE)
BUSY = re.compile("esc to (interrupt|cancel)|Executing Hook")


def set_up(rig: Rig, host: str) -> None:
    """The first-run questions answered, `subvisor setup`, and what that leaves to the user."""
    project = str(rig.project)
    if host == "claude":
        answers = {"hasCompletedOnboarding": True, "customApiKeyResponses": {"approved": ["dummy"]}}
        rig.write("user/.claude.json", answers | {"projects": {project: {"hasTrustDialogAccepted": True}}})
    if host == "gemini":
        rig.write("user/.gemini/trustedFolders.json", {project: "TRUST_FOLDER"})
    done = subprocess.run(["subvisor", "setup", host], env=rig.env, cwd=project, capture_output=True, check=False)
    assert done.returncode == 0, done
    if host == "codex":
        trusted = [f'[hooks.state."{hook["key"]}"]\ntrusted_hash = "{hook["currentHash"]}"\n' for hook in codex_hooks(rig)]
        settings, table = rig.root / "user/.codex/config.toml", "[mcp_servers.subvisor]\n"
        approved = settings.read_text().replace(table, table + 'default_tools_approval_mode = "approve"\n')
        settings.write_text("\n".join([approved, f'[projects."{project}"]\ntrust_level = "trusted"', *trusted]))


def codex_hooks(rig: Rig) -> list[dict[str, Any]]:
    """As its /hooks screen lists them for approval."""
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["codex", "app-server"], env=rig.env, cwd=rig.root, text=True, **pipes) as server:

        def ask(method: str, **params: Any) -> Any:
            assert server.stdout
            print(json.dumps({"id": method, "method": method, "params": params}), file=server.stdin, flush=True)
            return next(reply["result"] for reply in map(json.loads, server.stdout) if reply.get("id") == method)

        ask("initialize", clientInfo={"name": "real-agents", "version": "1"})
        return list(ask("hooks/list", cwds=[str(rig.project)])["data"][0]["hooks"])


def stop_codex_daemon(rig: Rig) -> None:
    subprocess.run(["codex", "app-server", "daemon", "stop"], env=rig.env, capture_output=True, check=True)
    # That leaves its updater.
    kill(rig, "daemon pid-update-loop")


def kill(rig: Rig, last_words: str) -> None:
    for pid, line in rig.processes().items():
        if line.endswith(last_words):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def command(host: str, mode: list[str], prompt: str) -> list[str]:
    return [host, *OPTIONS[host], "--model", str(ROLES[host]["model"]), *mode, prompt]


def wait_until_empty(rig: Rig) -> None:
    """A host's tasks are stopped just after it has gone. Whatever stays is named when the rig closes."""
    with suppress(AssertionError):
        until("nothing runs", lambda: not rig.programs(), PATIENCE)


def in_the_box(line: str, screen: str) -> bool:
    """The input box is the last line with a prompt sign."""
    return any(line in shown for shown in PROMPT.findall(screen)[-1:])


class Headless(Seat):
    """One request, after which the host exits."""

    def __init__(self, rig: Rig, word: str = "PARENT-1") -> None:
        super().__init__(rig.model, rig.agent, word)
        self.rig, self.out, self.err = rig, rig.root / f"{word}.out", rig.root / f"{word}.err"
        with self.out.open("w") as out, self.err.open("w") as err:
            self.process = subprocess.Popen(
                command(rig.agent, HEADLESS[rig.agent], f"Do the work of {word}."),
                env=rig.env,
                cwd=rig.project,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        rig.cleanup.callback(self.close)

    def finish(self, answer: str) -> None:
        """The host has to take this answer, with no further request."""
        self.say(answer)
        until("it exits", lambda: self.process.poll() is not None or not self.requests.empty(), PATIENCE)
        assert self.requests.empty(), f"it went on with {self.news()}"
        assert self.process.returncode == 0 and self.out.read_text().rstrip().endswith(answer), self.out.read_text()

    def kill(self) -> None:
        """The CLI and its launcher, which all have the prompt as an argument, and nothing that they started."""
        kill(self.rig, f"{self.word}.")
        assert self.process.wait(PATIENCE) != 0

    def close(self) -> None:
        if self.process.poll() is None:
            print(self.err.read_text()[-1500:])
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Terminal(Seat):
    """The host's own interface, in a tmux server of the case's own."""

    def __init__(self, rig: Rig, word: str = "PARENT-1", daemon: bool = False) -> None:
        super().__init__(rig.model, rig.agent, word)
        self.rig = rig
        first = command(rig.agent, [] if daemon else INTERACTIVE[rig.agent], f"Do the work of {self.word}.")
        self.tmux("new-session", "-d", "-x", "150", "-y", "60", *first)
        rig.cleanup.callback(self.tmux, "kill-server")
        until("its model knows of the tools", self.knows_the_tools, PATIENCE)

    def knows_the_tools(self) -> bool:
        """Claude Code's terminal sends a first prompt without waiting for its servers."""
        if not (knows := any("task_join" in message.text for message in self.listen())):
            self.reply(Turn(shell="true"))
        return knows

    def tmux(self, *words: str) -> str:
        socket = self.rig.root / f"{self.word}.tmux"
        done = subprocess.run(
            ["tmux", "-S", socket, *words], env=self.rig.env, cwd=self.rig.project, capture_output=True, check=True
        )
        return done.stdout.decode()

    def watch(self, what: str, shows: Callable[[str], object]) -> None:
        try:
            until(what, lambda: shows(self.tmux("capture-pane", "-p")), PATIENCE)
        except AssertionError as error:
            raise AssertionError(f"{error}:\n{self.tmux('capture-pane', '-p').strip()}") from None

    def enter(self, line: str) -> None:
        self.tmux("set-buffer", line, ";", "paste-buffer", "-p")
        self.watch("the line shows", lambda screen: in_the_box(line, screen))

        def is_taken(screen: str) -> bool:
            # An Enter that closely follows the text counts as a line break.
            if waiting := in_the_box(line, screen):
                self.tmux("send-keys", "Enter")
            return not waiting

        self.watch("the line is taken", is_taken)

    def ask(self, prompt: str) -> None:
        self.enter(f"{prompt} {self.word}")

    def clear(self) -> None:
        self.enter("/clear")
        self.watch("the screen is clear", lambda screen: self.word not in screen and PROMPT.search(screen))

    def interrupt(self) -> None:
        self.watch("it is at work", BUSY.search)
        self.tmux("send-keys", "Escape")
        self.watch("it has stopped", lambda screen: not BUSY.search(screen))
        self.open = None

    def finish(self, answer: str) -> None:
        """The host has to take this answer, with no further request."""
        self.say(answer)
        self.watch("the turn is over", lambda screen: answer in screen and not BUSY.search(screen) or self.requests.qsize())
        assert self.requests.empty(), f"it went on with {self.news()}"
