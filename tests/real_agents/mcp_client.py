"""The official Python MCP client calls every tool, in each way that it has of connecting."""

import asyncio
from typing import Any

from mcp import Client, StdioServerParameters
from parents import RESULT, TASK_ID
from rig import Rig

CLIENT = "Python MCP"
TOOLS = {"agent", "task_create", "task_list", "task_output", "task_wait", "task_join", "task_send", "task_stop"}
# It answers with the first message that it is sent.
LISTENER = """read -r start; read -r message; echo "$message" | sed 's/"message"/"result"/'"""


async def call_all(client: Client, rig: Rig) -> None:
    assert {tool.name for tool in (await client.list_tools()).tools} == TOOLS

    async def call(tool: str, fails: bool = False, **arguments: Any) -> str:
        reply = await client.call_tool(tool, arguments, read_timeout_seconds=60)
        assert bool(reply.is_error) == fails, reply
        return "\n".join(part.text for part in reply.content)

    async def start(tool: str, **arguments: Any) -> str:
        return TASK_ID.findall(await call(tool, description="A part", **arguments))[0]

    assert "From the fallback." in await call("agent", subagent_type="stand-in", prompt="Go.", description="A part")
    assert "prompt" in await call("agent", fails=True, description="A part")

    listener = await start("agent", subagent_type="listener", prompt="Listen.", run_in_background=True)
    server = await start("task_create", command="sleep 600")
    assert {listener, server} <= set(TASK_ID.findall(await call("task_list")))
    # The join can end only if the message gets past it.
    joined, _ = await asyncio.gather(call("task_join"), call("task_send", taskId=listener, message="MANGO"))
    assert [(task, "MANGO" in body) for task, body in RESULT.findall(joined)] == [(listener, True)], joined

    command = await start("task_create", command="echo $((6 * 7))-PEARS")
    assert "42-PEARS" in await call("task_wait", taskId=command)
    assert "42-PEARS" in await call("task_output", task_id=command)
    await call("task_stop", taskId=server)
    assert (record := rig.call("show", server))["reason"] == "stopped", record


async def connect(rig: Rig, mode: str) -> str:
    server = StdioServerParameters(command="subvisor", args=["mcp"], env=rig.env, cwd=rig.project)
    async with Client(server, mode=mode) as client:
        await call_all(client, rig)
        return str(client.protocol_version)


def every_tool(rig: Rig) -> str:
    rig.roles = {"listener": {"runner": "events", "command": ["sh", "-c", LISTENER]}}
    rig.configure()
    return " and ".join(asyncio.run(connect(rig, mode)) for mode in ("auto", "legacy"))
