"""The `mcp` package's server, over streamable HTTP with sessions."""

import asyncio
from typing import Any

from mcp import Client
from mcp.server.mcpserver import Context, MCPServer

from benchmarks.corpus.healthy.case import LONG, Healthy, note, seconds
from benchmarks.corpus.healthy.visit import Visit


class McpSessions(Healthy):
    """MCP server: sessions stay open, and a tool waits for a person's approval"""

    json_response = False

    def build(self) -> Any:
        server, approved, drafts = MCPServer("drafts"), asyncio.Event(), dict[str, str]()

        def session_of(context: Context) -> str:
            return (context.headers or {})["mcp-session-id"]

        @server.tool()
        async def draft(text: str, context: Context) -> str:
            drafts[session_of(context)] = text
            return "saved"

        @server.tool()
        async def send(context: Context) -> str:
            await asyncio.wait_for(approved.wait(), seconds(5))
            note(sent := f"sent {drafts[session_of(context)]}")
            return sent

        @server.tool()
        async def approve() -> str:
            approved.set()
            return "approved"

        return server.streamable_http_app(json_response=self.json_response)

    async def play(self, visit: Visit) -> None:
        async def session(**calls: dict[str, str]) -> object:
            async with Client(visit.url("/mcp"), mode="legacy") as client:  # the mode that has sessions
                return [(await client.call_tool(*call)).structured_content for call in calls.items()]

        await visit.start(session(draft={"text": "never sent"}))
        async for number in visit.steps(LONG):
            if number % 3 == 0:
                visit.start(session(draft={"text": f"mail {number}"}, send={}))
        visit.start(session(approve={}))


class McpJsonReplies(McpSessions):
    """MCP server: the same, with JSON replies in place of streams"""

    json_response = True
