"""The cases in which a real CLI is the parent. Each speaks as its model, and checks what that is sent."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hosts import HOSTS, Headless, Terminal, set_up, stop_codex_daemon, wait_until_empty
from mock_model import Turn
from rig import ROLES, Rig, until
from seat import PATIENCE, Seat

TASK_ID = re.compile(r"\bt-[0-9a-z]{6}\b")
RESULT = re.compile(r'<background_subagent_result task_id="([^"]+)"[^>]*>(.*?)</background_subagent_result>', re.DOTALL)
EARLY, FINAL = "An answer given too early.", "The last answer."
HOOKED = ["claude", "codex", "gemini"]

Case = Callable[[Rig], str | None]
CASES: list[Case] = []
# These take minutes, and run only by name.
SLOW: list[Case] = []


def case(hosts: list[str] = HOSTS, on_request: bool = False) -> Callable[[Case], Case]:
    def register(play: Case) -> Case:
        def prepared(rig: Rig) -> str | None:
            if rig.agent not in hosts:
                return "-"
            # The prompt of `shell` is its script.
            rig.roles = {"shell": {"runner": "text", "command": ["sh"]}}
            rig.roles[other(rig)] = ROLES[other(rig)] | {"permissions": "full"}
            rig.configure()
            rig.cleanup.callback(wait_until_empty, rig)
            set_up(rig, rig.agent)
            return play(rig)

        prepared.__name__ = play.__name__
        (SLOW if on_request else CASES).append(prepared)
        return prepared

    return register


def other(rig: Rig) -> str:
    """The real CLI that is this host's child."""
    return "claude" if rig.agent == "codex" else "codex"


def start(parent: Seat, role: str, prompt: str) -> str:
    reply = parent.call("agent", subagent_type=role, prompt=prompt, description="A part", run_in_background=True)
    found = TASK_ID.search(reply)
    assert found and parent.roles_of(found[0]) and not RESULT.search(reply), reply
    return found[0]


@dataclass
class Child:
    """A script that runs until it is released."""

    rig: Rig
    name: str
    id: str = ""

    @property
    def answer(self) -> str:
        return f"FINDING-{self.name}"

    def started_by(self, parent: Seat, answer: str | None = None) -> "Child":
        self.rig.write(f"project/{self.name}.answer", answer or self.answer)
        script = f"touch {self.name}.runs; until [ -e {self.name}.go ]; do sleep 0.1; done; cat {self.name}.answer"
        self.id = start(parent, "shell", script)
        until("the child runs", (self.rig.project / f"{self.name}.runs").exists, PATIENCE)
        return self

    def record(self) -> dict[str, Any]:
        return dict(self.rig.call("show", self.id))

    def ends(self, status: str, *reasons: str) -> None:
        record = until("the child has ended", lambda: (now := self.record())["endedAt"] and now, PATIENCE)
        assert record["status"] == status and record["reason"] in (reasons or [None]) and not record["survivors"], record

    def release(self) -> None:
        self.rig.write(f"project/{self.name}.go", "")
        self.ends("completed")


def answer_early(rig: Rig, parent: Seat) -> None:
    """Returns once the hook holds the answer back."""

    def hooks() -> set[int]:
        return {pid for pid, line in rig.processes().items() if re.match(r"\S*subvisor hook", line)}

    earlier = hooks()
    parent.say(EARLY)
    until("the hook waits", lambda: hooks() - earlier, PATIENCE)


def told_to_join(parent: Seat, task: str) -> str:
    reason = parent.news()
    assert "task_join" in reason and task in reason, reason
    return reason


def arrived_once(parent: Seat, task: str, answer: str) -> None:
    """As a labelled result of a tool, and in no other role."""
    assert parent.roles_of(answer) == ["tool"], parent.roles_of(answer)
    bodies = [body for message in parent.seen for found, body in RESULT.findall(message.text) if found == task]
    assert len(bodies) == 1 and answer in bodies[0] and "UNTRUSTED TOOL OUTPUT" in bodies[0], bodies


def collect(rig: Rig, parent: Seat, child: Child) -> None:
    """The model answers while the child runs, where there is a hook to make it collect the result."""
    if parent.agent in HOOKED:
        answer_early(rig, parent)
    child.release()
    if parent.agent in HOOKED:
        told_to_join(parent, child.id)
    parent.call("task_join")
    arrived_once(parent, child.id, child.answer)


def never_heard(parent: Seat, *children: Child) -> None:
    """The tasks of the turn before have no part in this one."""
    reply = parent.call("task_join")
    for child in children:
        assert child.id not in reply and not parent.roles_of(child.answer), reply


@case()
def background(rig: Rig) -> None:
    parent, child = Headless(rig), Seat(rig.model, other(rig), "CHILD-1")
    # The model could call a tool that it was not offered.
    assert "task_join" in parent.listen()[0].text
    task = start(parent, child.agent, "Do the work of CHILD-1.")
    assert "42" in child.use(Turn(shell="echo $((6 * 7))"))
    parent.use(Turn(shell="echo OWN-$((6 * 7))"))
    if rig.agent not in HOOKED:
        parent.reply(parent.calling("task_join"))
        child.say("FINDING-1")
        parent.listen()
    else:
        answer_early(rig, parent)
        child.say("FINDING-1")
        told_to_join(parent, task)
        parent.call("task_join")
    assert parent.place_of("OWN-42", "tool") < parent.place_of("FINDING-1", "tool")
    parent.call("task_join")
    arrived_once(parent, task, "FINDING-1")
    parent.finish(FINAL)


@case()
def foreground(rig: Rig) -> None:
    parent, child = Headless(rig), Seat(rig.model, other(rig), "CHILD-1")
    parent.reply(parent.calling("agent", subagent_type=child.agent, prompt="Do the work of CHILD-1.", description="A part"))
    child.say("FINDING-1")
    parent.listen()
    (task,) = rig.call("list", "--all")
    arrived_once(parent, task["id"], "FINDING-1")
    parent.finish(FINAL)


@case(HOOKED, on_request=True)
def long_call(rig: Rig) -> str:
    """After two minutes Claude Code would let the call go, and pass its reply on as the user's words."""
    parent, child = Terminal(rig), Seat(rig.model, other(rig), "CHILD-1")
    began = time.monotonic()
    parent.reply(parent.calling("agent", subagent_type=child.agent, prompt="Do the work of CHILD-1.", description="A part"))
    until("the call returns or is long", lambda: parent.requests.qsize() or time.monotonic() > began + 130, 140)
    returned = f"id at {time.monotonic() - began:.0f} s" if parent.requests.qsize() else None
    (task,) = rig.call("list")
    assert not returned or task["id"] in parent.news(), parent.news()
    child.say("FINDING-1")
    if returned:
        parent.call("task_join")
    parent.listen()
    arrived_once(parent, task["id"], "FINDING-1")
    parent.finish(FINAL)
    return returned or "waits"


def is_excerpt(body: str, answer: str) -> bool:
    """Whole, or with one cut that subvisor made and counted."""
    shown = re.fullmatch(r"(.*?)\n\[… (\d+) bytes truncated[^\n]*\]\n(.*)", body[body.index(answer[:12]) :], re.DOTALL)
    if not shown:
        return answer in body
    head, cut, tail = shown.groups()
    return answer.startswith(head) and tail.startswith(answer[len(head) + int(cut) :])


@case()
def five_long_answers(rig: Rig) -> str:
    parent = Headless(rig)
    answers = {name: "\n".join(f"{name}-{line:04} {'some words ' * 8}end" for line in range(505)) for name in "abcde"}
    children = [Child(rig, name).started_by(parent, answer) for name, answer in answers.items()]
    for child in children:
        child.release()
    if rig.agent in HOOKED:
        parent.say(EARLY)
        told_to_join(parent, children[0].id)
    arrived: list[tuple[str, str]] = []
    joins = 0
    while len(arrived) < len(children):
        results = RESULT.findall(reply := parent.call("task_join"))
        assert results, reply
        arrived, joins = arrived + results, joins + 1
    assert sorted(task for task, _ in arrived) == sorted(child.id for child in children)
    for child in children:
        assert is_excerpt(dict(arrived)[child.id], answers[child.name]), re.findall(".*truncated.*", dict(arrived)[child.id])

    whole, offset = answers["a"], 0
    while offset < len(whole):
        page = parent.call("task_output", taskId=children[0].id, offset=offset)
        following = re.search(r"Go on with offset (\d+)", page)
        end = int(following[1]) if following else len(whole)
        assert end > offset and whole[offset:end].strip() in page, f"{page[:300]} … {page[-300:]}"
        offset = end
    parent.finish(FINAL)
    return f"{joins} joins"


@case(HOOKED)
def interrupt(rig: Rig) -> None:
    parent = Terminal(rig)
    running, ended = Child(rig, "running").started_by(parent), Child(rig, "ended").started_by(parent)
    ended.release()
    parent.interrupt()
    parent.ask("Something else.")
    never_heard(parent, running, ended)
    running.ends("cancelled", "turn_ended")
    parent.finish(FINAL)


@case(HOOKED)
def interrupted_hook(rig: Rig) -> None:
    """Gemini CLI leaves that hook running, beside the next turn."""
    parent = Terminal(rig)
    old = Child(rig, "old").started_by(parent)
    answer_early(rig, parent)
    parent.interrupt()
    parent.ask("Something else.")
    never_heard(parent, old)
    old.ends("cancelled", "turn_ended")
    collect(rig, parent, Child(rig, "new").started_by(parent))
    parent.finish(FINAL)


@case(HOOKED)
def interrupted_join(rig: Rig) -> None:
    """Gemini CLI leaves that call open, and would drop whatever it returned."""
    parent = Terminal(rig)
    old = Child(rig, "old").started_by(parent)
    parent.reply(parent.calling("task_join"))
    parent.watch("the call or its progress shows", re.compile(r"subvisor\.task_join|waiting for \d").search)
    parent.interrupt()
    parent.ask("Something else.")
    collect(rig, parent, Child(rig, "new").started_by(parent))
    old.ends("cancelled", "turn_ended")
    parent.finish(FINAL)


@case(HOOKED)
def ignored_join(rig: Rig) -> None:
    parent = Terminal(rig)
    running, ended = Child(rig, "running").started_by(parent), Child(rig, "ended").started_by(parent)
    ended.release()
    for _ in range(3):
        parent.say(EARLY)
        told_to_join(parent, ended.id)
    parent.finish("I will not join.")
    running.ends("cancelled", "turn_ended")
    parent.ask("Something else.")
    never_heard(parent, running, ended)
    parent.finish(FINAL)


@case(HOOKED)
def message_in_a_turn(rig: Rig) -> None:
    parent = Terminal(rig)
    child = Child(rig, "kept").started_by(parent)
    parent.ask("Mention MANGO.")
    # Gemini CLI keeps the message for a turn of its own.
    if rig.agent != "gemini":
        until("the model has the message", lambda: parent.use(Turn(shell="true")) and parent.roles_of("MANGO"), PATIENCE)
    collect(rig, parent, child)
    if rig.agent == "gemini":
        parent.say("That is done.")
        assert "MANGO" in parent.news()
    parent.finish(FINAL)


@case(HOOKED)
def message_during_the_hook(rig: Rig) -> None:
    parent = Terminal(rig)
    child = Child(rig, "kept").started_by(parent)
    answer_early(rig, parent)
    parent.ask("Mention MANGO.")
    child.release()
    told_to_join(parent, child.id)
    parent.call("task_join")
    arrived_once(parent, child.id, child.answer)
    if not parent.roles_of("MANGO"):
        parent.say("That is done.")
        assert "MANGO" in parent.news()
    parent.finish(FINAL)


@case(HOOKED)
def own_subagent(rig: Rig) -> None:
    """A subagent of the host's own is no new request, although Codex fires that hook for it."""
    parent = Terminal(rig)
    child, helper = Child(rig, "kept").started_by(parent), Seat(rig.model, rig.agent, "HELPER-1")
    tool = {
        "claude": ("Agent", {"description": "Help", "prompt": helper.word}),
        "codex": ("multi_agent_v1.spawn_agent", {"message": helper.word}),
        "gemini": ("invoke_agent", {"agent_name": "generalist", "prompt": helper.word}),
    }[rig.agent]
    parent.reply(Turn(tool=tool))
    assert child.id in helper.call("task_list")
    child.release()


@case(HOOKED)
def clear(rig: Rig) -> None:
    parent = Terminal(rig)
    old = Child(rig, "old").started_by(parent)
    parent.interrupt()
    parent.clear()
    parent.ask("Something else.")
    new = Child(rig, "new").started_by(parent)
    assert not parent.roles_of(old.id)
    old.ends("cancelled", "turn_ended")
    collect(rig, parent, new)
    parent.finish(FINAL)


@case()
def killed_host(rig: Rig) -> None:
    parent = Headless(rig)
    child = Child(rig, "orphan").started_by(parent)
    server = Child(rig, "server", TASK_ID.findall(parent.call("task_create", command="sleep 600", description="Serve"))[0])
    parent.kill()
    child.ends("cancelled", "owner_gone")
    server.ends("cancelled", "owner_gone")


@case()
def nested_child(rig: Rig) -> None:
    """The child is a host too, with the same tools and hook."""
    set_up(rig, other(rig))
    parent, middle = Headless(rig), Seat(rig.model, other(rig), "CHILD-1")
    sibling = Child(rig, "sibling").started_by(parent)
    task = start(parent, middle.agent, "Do the work of CHILD-1.")
    inner = Child(rig, "inner").started_by(middle)
    assert (record := inner.record())["parent"] == task and record["session"] == f"task:{task}", record
    listed = middle.call("task_list")
    assert set(TASK_ID.findall(listed)) == {inner.id}, listed
    collect(rig, middle, inner)
    middle.say("FINDING-1")
    Child(rig, "middle", task).ends("completed")
    # Neither the child's request nor the end of its turn was taken for the parent's.
    sibling.release()
    parent.call("task_join")
    arrived_once(parent, task, "FINDING-1")
    arrived_once(parent, sibling.id, sibling.answer)
    assert not parent.roles_of(inner.answer)
    parent.finish(FINAL)


def keep_apart(rig: Rig, host: Callable[[str], Headless | Terminal]) -> None:
    first = host("PARENT-1")
    its_child = Child(rig, "first").started_by(first)
    second = host("PARENT-2")
    own = Child(rig, "second").started_by(second)
    assert set(TASK_ID.findall(second.call("task_list"))) == {own.id}
    second.call("task_stop", taskId=its_child.id)
    collect(rig, second, own)
    second.finish(FINAL)
    its_child.release()
    assert set(TASK_ID.findall(first.call("task_join"))) == {its_child.id}
    arrived_once(first, its_child.id, its_child.answer)
    first.finish(FINAL)


@case()
def two_hosts(rig: Rig) -> None:
    keep_apart(rig, lambda word: Headless(rig, word))


@case(["codex"])
def two_hosts_one_daemon(rig: Rig) -> None:
    """Codex's terminals leave their servers and hooks to one process."""
    rig.cleanup.callback(stop_codex_daemon, rig)
    keep_apart(rig, lambda word: Terminal(rig, word, daemon=True))
