"""A scratch HOME in which each CLI finds the mock model, and a supervisor in it."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from mock_model import MockModel

# For each agent: its role's settings.
ROLES = {
    "claude": {"model": "claude-sonnet-4-6"},
    "codex": {"model": "mock-model"},
    "opencode": {"model": "mock/large"},
    "gemini": {"model": "gemini-2.5-flash"},
    "gemini-acp": {"runner": "acp", "command": ["gemini", "--acp", "--skip-trust"], "model": "gemini-2.5-flash"},
    "codex-acp": {"runner": "acp", "command": ["codex-acp"]},
    "claude-acp": {
        "runner": "acp",
        "command": ["claude-agent-acp"],
        # It would try a wrong key for three minutes, unseen.
        "env": {"ANTHROPIC_MODEL": "claude-sonnet-4-6", "CLAUDE_CODE_MAX_RETRIES": "1"},
    },
}
CODEX_SETTINGS = """
model = "mock-model"
model_provider = "mock"
check_for_update_on_startup = false
analytics.enabled = false
features = {{ plugins = false, apps = false }}
model_providers.mock = {{ name = "mock", base_url = "{url}/v1", env_key = "MOCK_KEY", wire_api = "responses" }}
"""
GEMINI_SETTINGS = {
    "security": {"auth": {"selectedType": "gemini-api-key"}},
    "privacy": {"usageStatisticsEnabled": False},
    "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    # Its own breaker would act before subvisor's.
    "model": {"disableLoopDetection": True},
}


def until(what, condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.05)
    return value


def expect(record, **fields):
    actual = record | record.get("usage", {}) | (record.get("result") or {})
    wrong = {name: actual.get(name) for name, value in fields.items() if actual.get(name) != value}
    assert not wrong, f"{wrong}, not {fields}, in {record}"


class Rig:
    def __init__(self, agent, scratch):
        self.agent, self.model = agent, MockModel()
        self.temporary = tempfile.TemporaryDirectory(dir=scratch)
        self.root = Path(self.temporary.name)
        self.project = self.root / "project"
        # Roles beside the agent's own, and what to close before looking for survivors.
        self.roles, self.cleanup = {}, ExitStack()
        url = self.model.url
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{url}/v1", "apiKey": "dummy"},
            "models": {"large": {"tool_call": True, "cost": {"input": 3, "output": 15, "cache_read": 0.3}}},
        }
        self.write("project/README", "A project.\n")
        self.write("tmp/keep", "")
        self.write("user/.codex/config.toml", CODEX_SETTINGS.format(url=url))
        self.write("user/.gemini/settings.json", GEMINI_SETTINGS)
        self.write("user/.config/opencode/opencode.json", {"enabled_providers": ["mock"], "provider": {"mock": provider}})
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": f"{self.root}/user",
            "TMPDIR": f"{self.root}/tmp",
            "SUBVISOR_HOME": f"{self.root}/subvisor",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "ANTHROPIC_BASE_URL": url,
            "GOOGLE_GEMINI_BASE_URL": url,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "npm_config_offline": "true",
        }
        self.env |= dict.fromkeys(["ANTHROPIC_API_KEY", "GEMINI_API_KEY", "MOCK_KEY"], "dummy")
        self.env |= {
            f"OPENCODE_DISABLE_{what}": "1" for what in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")
        }
        self.configure()

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def configure(self, **role):
        stand_in = {"runner": "text", "command": ["echo", "From the fallback."]}
        own = {self.agent: ROLES[self.agent] | role} if self.agent in ROLES else {}
        agents = own | {"stand-in": stand_in} | self.roles
        prices = {model: {"input": 3, "output": 15} for model in ("mock-model", "gemini-2.5-flash")}
        self.write("subvisor/config.jsonc", {"agents": agents, "prices": prices})

    def widen_own_settings(self):
        """As a user would who lets the CLI do anything."""
        self.write("user/.claude/settings.json", {"permissions": {"allow": ["Bash", "Write"], "defaultMode": "acceptEdits"}})
        self.write("user/.gemini/policies/all.toml", '[[rule]]\ntoolName = "*"\ndecision = "allow"\npriority = 999\n')
        codex = self.root / "user/.codex/config.toml"
        codex.write_text('sandbox_mode = "danger-full-access"\n' + codex.read_text())
        self.env["OPENCODE_CONFIG_CONTENT"] = json.dumps(
            {"agent": {"build": {"permission": {"*": "allow"}}}, "permission": {"bash": "allow"}}
        )

    def call(self, *args):
        done = subprocess.run(
            ["subvisor", "--json", *args], env=self.env, cwd=self.project, capture_output=True, check=False, timeout=300
        )
        return json.loads(done.stdout)

    def start(self, *options, prompt="Do the task.", permissions="full"):
        return self.submit(*options, "--permissions", permissions, "--", prompt)["id"]

    def submit(self, *args):
        return self.call("run", "--background", "--agent", self.agent, *args)

    def run(self, *options, **more):
        return self.call("wait", "--timeout", "240s", self.start(*options, **more))

    def programs(self):
        return list(self.processes().values())

    def processes(self):
        """By pid, the command lines of all that runs in the project's folder."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if (process / "cwd").readlink() == self.project:
                    found[int(process.name)] = (process / "cmdline").read_text(errors="replace").replace("\0", " ").strip()
            except OSError:
                pass
        return found

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self.cleanup.close()
        survivors = self.programs()
        if failure:
            for task in self.call("list"):
                print(self.call("output", "--stderr", task["id"]).get("content", "")[-1500:])
        self.call("shutdown")
        self.model.shutdown()
        self.temporary.cleanup()
        assert failure or not survivors, f"these survived: {survivors}"
