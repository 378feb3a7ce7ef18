"""The cases of `--sandbox`."""

import os
import subprocess

import mock_login
from mock_model import Turn
from rig import expect

DONE = Turn("It is done.")
# In HOME: the folders from which the CLIs take settings, hooks, plugins and programs.
OWN_FOLDERS = [".claude", ".codex", ".gemini", ".config/opencode", ".cache/opencode", ".local/share/opencode"]
# What the role of an ACP agent has to list.
LISTED = {"gemini-acp": ".gemini", "codex-acp": ".codex", "claude-acp": ".claude"}


def prepare(rig):
    if listed := LISTED.get(rig.agent):
        (rig.root / "user" / listed).mkdir(exist_ok=True)
        mode = {"env": {"INITIAL_AGENT_MODE": "agent-full-access"}} if rig.agent == "codex-acp" else {}
        rig.configure(sandbox={"write": [f"~/{listed}"]}, **mode)


def snapshot(rig):
    listed = rig.root / "user" / LISTED.get(rig.agent, "nothing")
    paths = [path for path in (rig.root / "user").rglob("*") if not path.is_relative_to(listed)]
    return {path: path.is_file() and path.read_bytes() for path in paths}


def work_and_continue(rig):
    before, outside = snapshot(rig), rig.root / "outside"
    planting = "".join(f"; echo x > ~/{folder}/planted" for folder in OWN_FOLDERS)
    shell = f'echo one > "$TMPDIR/made" && cp "$TMPDIR/made" made; echo x > {outside}{planting}'
    rig.model.play(Turn(shell=shell), Turn(write=f"{rig.project}/written"), Turn(write=str(outside)), DONE)
    first = rig.run("--sandbox", prompt="Remember PINEAPPLE.")
    expect(first, status="completed", text=DONE.text, sandbox=True, toolCalls=3)
    assert sorted(os.listdir(rig.project)) == ["README", "made", "written"], rig.model.requests[-1][-3000:]
    assert not outside.exists() and "outside: Permission denied" in rig.model.requests[1]

    rig.model.play(Turn(shell="touch again; echo x > ~/planted"), DONE)
    second = rig.call("continue", "--permissions", "full", first["id"], "Go on.")
    expect(second, status="completed", run=2, text=DONE.text, toolCalls=1)
    assert "PINEAPPLE" in rig.model.requests[0] and (rig.project / "again").exists()
    assert snapshot(rig) == before


def sandbox_in_a_fresh_home(rig):
    prepare(rig)
    work_and_continue(rig)


def sandbox_in_a_used_home(rig):
    """With a key, a stored login opens nothing."""
    rig.write("user/.codex/auth.json", {"OPENAI_API_KEY": "dummy"})
    rig.write("user/.claude/.credentials.json", {})
    rig.model.play(Turn(shell="true"), DONE)
    expect(outside := rig.run(), status="completed")
    prepare(rig)
    if rig.agent not in LISTED:
        moved = rig.call("continue", "--sandbox", "--permissions", "full", outside["id"], "Go on.")
        assert "not begun in a sandbox" in str(moved.get("message")), moved
    # The others need their settings to find the model at all.
    rig.write("user/.claude/settings.json", {"language": "BASQUE"})
    work_and_continue(rig)
    assert rig.agent != "claude" or "BASQUE" in rig.model.requests[0]


def sandbox_and_worktree(rig):
    def git(*words, **more):
        return subprocess.run(["git", *words], env=rig.env, cwd=rig.project, capture_output=True, check=True, **more).stdout

    prepare(rig)
    rig.write("user/.gitconfig", "[user]\nname = A\nemail = a@example.com\n")
    for words in (["init"], ["add", "."], ["commit", "-m", "Begin"]):
        git(*words)
    commit = 'git add made && said=$(git commit -qm Work 2>&1); echo "$said" > said'
    rig.model.play(Turn(shell=f"echo one > made; {commit}; touch {rig.project}/outside"), DONE)
    record = rig.run("--sandbox", "--worktree")
    expect(record, status="completed", text=DONE.text)
    assert git("log", "-1", "--format=%s", record["worktree"]["branch"]) == b"Work\n" and not git("status", "--short")
    git("apply", input=subprocess.check_output(["subvisor", "diff", record["id"]], env=rig.env, cwd=rig.project))
    assert (rig.project / "made").read_text() == "one\n"
    # Newer versions of git ask for that lock, and do without.
    said = (rig.project / "said").read_text().strip().splitlines()
    assert all(line.endswith("packed-refs.lock': Permission denied") for line in said), said


def sandbox_and_read_only(rig):
    prepare(rig)
    if rig.agent not in LISTED:
        rig.widen_own_settings()
    rig.model.play(Turn(shell="touch made"), Turn(write=f"{rig.project}/written"), DONE)
    record = rig.run("--sandbox", permissions="read-only")
    assert os.listdir(rig.project) == ["README"], os.listdir(rig.project)
    if rig.agent == "codex":
        assert "--permissions full" in record["message"] and not rig.model.requests, record
        return "refused"
    assert record["deniedTools"], record
    return None


def sandbox_and_login(rig):
    """A login that the CLI saves from inside reaches the user's file."""
    turns = []
    if rig.agent == "claude":
        login = {"accessToken": "stale", "refreshToken": "stale", "expiresAt": 1, "scopes": ["user:inference"]}
        file, login = ".claude/.credentials.json", {"claudeAiOauth": login}
        del rig.env["ANTHROPIC_API_KEY"]
    elif rig.agent == "codex":
        tokens = {"id_token": "e30.e30.e30", "access_token": "stale", "refresh_token": "stale", "account_id": "a"}
        file, login = ".codex/auth.json", {"tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"}
        settings = rig.root / "user/.codex/config.toml"
        settings.write_text(settings.read_text().replace('env_key = "MOCK_KEY"', "requires_openai_auth = true"))
    elif rig.agent == "opencode":
        file, login = ".local/share/opencode/auth.json", {name: {"type": "api", "key": name} for name in ("stale", "fresh")}
        turns = [Turn(shell="opencode auth logout stale")]
    else:
        return "-"
    rig.write(f"user/{file}", login)
    rig.env |= mock_login.serve(rig)
    rig.model.play(*turns, DONE)
    expect(rig.run("--sandbox"), status="completed")
    saved = (rig.root / "user" / file).read_text()
    assert '"fresh"' in saved and "stale" not in saved, saved
    return None


CASES = [sandbox_in_a_fresh_home, sandbox_in_a_used_home, sandbox_and_worktree, sandbox_and_read_only, sandbox_and_login]
