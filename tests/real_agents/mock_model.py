"""A scripted model on 127.0.0.1, for the Anthropic, OpenAI (Responses and chat) and Gemini APIs.

A request that offers tools takes the next turn of the script, and the last turn repeats. One with no
tools, such as a CLI makes for a title, gets a stock reply. Every reply costs 1,000 input tokens, 200
of them cached, and 50 output tokens.

A request that holds the word of a seat goes to that seat instead, and waits there for its turn.
"""

import itertools
import json
import queue
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FRESH, CACHED, OUTPUT = 800, 200, 50
serial = itertools.count(1)


@dataclass
class Turn:
    text: str = ""
    shell: str | None = None
    # The path of a file to create with the CLI's own tool for that.
    write: str | None = None
    # Any other tool, by name and arguments. A dot ends the name of a Codex namespace.
    tool: tuple | None = None
    status: int = 200


def call_for(turn, api):
    """The tool's name and arguments. A tool is called even where it was not offered, as models do."""
    note = f"step {next(serial)} {'ab'[next(serial) % 4 // 2]}"
    if turn.shell:
        name, field = {
            "anthropic": ("Bash", "command"),
            "responses": ("exec_command", "cmd"),
            "chat": ("bash", "command"),
            "gemini": ("run_shell_command", "command"),
        }[api]
        return name, {field: turn.shell} | ({"yield_time_ms": 30000} if api == "responses" else {"description": note})
    if turn.write:
        patch = f"apply_patch <<'EOF'\n*** Begin Patch\n*** Add File: {turn.write}\n+written\n*** End Patch\nEOF"
        return {
            "anthropic": ("Write", {"file_path": turn.write, "content": "written"}),
            "responses": ("exec_command", {"cmd": patch}),
            "chat": ("write", {"filePath": turn.write, "content": "written"}),
            "gemini": ("write_file", {"file_path": turn.write, "content": "written"}),
        }[api]
    return turn.tool


def anthropic(text, call, model):
    usage = {"input_tokens": FRESH, "cache_read_input_tokens": CACHED, "output_tokens": 1}
    message = {"id": f"msg_{next(serial)}", "type": "message", "role": "assistant", "model": model, "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})] if text else []
    if call:
        opening = {"type": "tool_use", "id": f"toolu_{next(serial)}", "name": call[0], "input": {}}
        blocks.append((opening, {"type": "input_json_delta", "partial_json": json.dumps(call[1])}))
    for index, (opening, delta) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": opening}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if call else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": OUTPUT}}
    yield {"type": "message_stop"}


def responses(text, call, model):
    response = {"id": f"resp_{next(serial)}", "model": model}
    yield {"type": "response.created", "response": response}
    if text:
        item = {"type": "message", "role": "assistant", "id": f"msg_{next(serial)}"}
        yield {"type": "response.output_item.added", "item": item | {"content": []}}
        yield {"type": "response.output_text.delta", "item_id": item["id"], "delta": text}
        yield {"type": "response.output_item.done", "item": item | {"content": [{"type": "output_text", "text": text}]}}
    if call:
        namespace, _, name = call[0].rpartition(".")
        item = {"type": "function_call", "call_id": f"call_{next(serial)}", "name": name}
        item |= {"namespace": namespace} if namespace else {}
        yield {"type": "response.output_item.done", "item": item | {"arguments": json.dumps(call[1])}}
    usage = {
        "input_tokens": FRESH + CACHED,
        "input_tokens_details": {"cached_tokens": CACHED},
        "output_tokens": OUTPUT,
        "total_tokens": FRESH + CACHED + OUTPUT,
    }
    yield {"type": "response.completed", "response": response | {"usage": usage}}


def chat(text, call, model):
    delta = {"role": "assistant", "content": text}
    if call:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        delta["tool_calls"] = [{"index": 0, "id": f"call_{next(serial)}", "type": "function", "function": function}]
    usage = {
        "prompt_tokens": FRESH + CACHED,
        "completion_tokens": OUTPUT,
        "prompt_tokens_details": {"cached_tokens": CACHED},
    }
    chunk = {"id": f"chat_{next(serial)}", "model": model}
    yield chunk | {"choices": [{"index": 0, "delta": delta}]}
    yield chunk | {"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}], "usage": usage}


def gemini(text, call, _model):
    parts = ([{"text": text}] if text else []) + ([{"functionCall": {"name": call[0], "args": call[1]}}] if call else [])
    usage = {
        "promptTokenCount": FRESH + CACHED,
        "cachedContentTokenCount": CACHED,
        "candidatesTokenCount": OUTPUT,
        "totalTokenCount": FRESH + CACHED + OUTPUT,
    }
    yield {"candidates": [{"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}], "usageMetadata": usage}


APIS = {"/messages": anthropic, "/responses": responses, "/chat/completions": chat, "enerateContent": gemini}
ERRORS = {
    401: ("authentication_error", "UNAUTHENTICATED", "The key is wrong"),
    429: ("rate_limit_error", "RESOURCE_EXHAUSTED", "Too many requests"),
    500: ("api_error", "INTERNAL", "Internal server error"),
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, kind, body):
        self.send_response(status)
        # So that a CLI's own retries are quick.
        for name, value in {"content-type": kind, "content-length": len(body.encode()), "retry-after-ms": 50}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        api = next((api for part, api in APIS.items() if part in self.path), None)
        if api is None or "count_tokens" in self.path:
            return self.reply(404, "application/json", "{}")
        turn = self.server.next_turn(request) if request.get("tools") else Turn('{"next_speaker": "user"}')
        if turn.status != 200:
            kind, status, message = ERRORS[turn.status]
            error = {"type": kind, "message": message}
            if api is gemini:
                # It tries a limit that is not a daily one for several minutes.
                daily = {"@type": "type.googleapis.com/google.rpc.QuotaFailure", "violations": [{"quotaId": "PerDay"}]}
                error = {
                    "code": turn.status,
                    "status": status,
                    "message": message,
                    "details": [daily] * (turn.status == 429),
                }
            return self.reply(turn.status, "application/json", json.dumps({"type": "error", "error": error}))
        events = list(api(turn.text, call_for(turn, api.__name__), request.get("model")))
        if ":generateContent" in self.path:
            return self.reply(200, "application/json", json.dumps(events[0]))
        lines = [
            (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n" for event in events
        ]
        return self.reply(200, "text/event-stream", "".join(lines) + "data: [DONE]\n\n" * (api is chat))


class MockModel(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.lock = threading.Lock()
        # By word, in order of precedence: queues of a request and the queue that takes its turn.
        self.seats = {}
        self.play()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def play(self, *turns):
        self.turns = turns
        # Each request that took a turn, as JSON.
        self.requests = []

    def next_turn(self, request):
        text = json.dumps(request)
        for word, seat in list(self.seats.items()):
            if word in text:
                seat.put((request, turn := queue.SimpleQueue()))
                return turn.get()
        with self.lock:
            self.requests.append(text)
            return self.turns[min(len(self.requests), len(self.turns)) - 1]

    def handle_error(self, *_):
        """A CLI that is killed hangs up in the middle of a request."""
