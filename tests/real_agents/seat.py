"""A case in the model's place: it reads each request of one agent, and says what comes next."""

import queue
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mock_model import MockModel, Turn

# Many times what any step takes, and less than any timeout that could end a task in its stead.
PATIENCE = 45
TOOL_NAMES = {"claude": "mcp__subvisor__", "codex": "mcp__subvisor.", "gemini": "mcp_subvisor_", "opencode": "subvisor_"}


@dataclass
class Message:
    """The role is `tool` for a tool's result, whichever role the API carries that in."""

    role: str
    text: str


def strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings(inner)


def messages(request: dict[str, Any]) -> Iterator[Message]:
    """All the text of a request to any of the APIs, its system prompt and tools first."""
    field = next(name for name in ("messages", "input", "contents") if name in request)
    yield Message("system", "\n".join(strings(request | {field: None})))
    for item in request[field]:
        content = item.get("content") or item.get("parts")
        for part in content if isinstance(content, list) else [item]:
            is_result = part.get("type") in ("tool_result", "function_call_output") or "functionResponse" in part
            yield Message("tool" if is_result else item.get("role", "assistant"), "\n".join(strings(part)))


class Seat:
    """Takes the requests that hold `word`, so each prompt to the agent has to."""

    def __init__(self, model: MockModel, agent: str, word: str) -> None:
        self.agent, self.word = agent, word
        self.requests: queue.SimpleQueue[tuple[dict[str, Any], queue.SimpleQueue[Turn]]] = queue.SimpleQueue()
        self.open: queue.SimpleQueue[Turn] | None = None
        self.seen: list[Message] = []
        model.seats[word] = self.requests

    def listen(self) -> list[Message]:
        """Waits for a request, unless one is still unanswered."""
        if not self.open:
            try:
                request, self.open = self.requests.get(timeout=PATIENCE)
            except queue.Empty:
                raise AssertionError(f"{self.agent} asked its model nothing after {self.seen[-2:]}"[-3000:]) from None
            self.seen = list(messages(request))
        return self.seen

    def reply(self, turn: Turn) -> None:
        self.listen()
        assert self.open
        self.open.put(turn)
        self.open = None

    def say(self, text: str) -> None:
        self.reply(Turn(text))

    def use(self, turn: Turn) -> str:
        self.reply(turn)
        return [message.text for message in self.listen() if message.role == "tool"][-1]

    def call(self, tool: str, **arguments: Any) -> str:
        """One of subvisor's tools. Returns its reply as the host passed it on."""
        return self.use(self.calling(tool, **arguments))

    def calling(self, tool: str, **arguments: Any) -> Turn:
        return Turn(tool=(TOOL_NAMES[self.agent] + tool, arguments))

    def news(self) -> str:
        """What the next request has after the model's last words."""
        seen = self.listen()
        spoke = max((index for index, message in enumerate(seen) if message.role in ("assistant", "model")), default=0)
        return "\n".join(message.text for message in seen[spoke + 1 :])

    def roles_of(self, text: str) -> list[str]:
        """The role of each occurrence in the latest request."""
        return [message.role for message in self.seen for _ in range(message.text.count(text))]

    def place_of(self, text: str, role: str) -> int:
        places = [index for index, message in enumerate(self.seen) if message.role == role and text in message.text]
        assert places, f"no {role} message has {text}"
        return places[0]
