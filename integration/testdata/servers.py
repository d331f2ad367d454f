"""usage: servers.py DIRECTORY

Runs servers on Unix sockets in DIRECTORY. The sockets json and sse have the official MCP server, in each of its two
ways to respond. It adds the name of each tool that is called to the file calls. The socket websocket has an echo
server, which adds the client's Authorization header to each text.
"""

import asyncio
import os
import sys

import uvicorn
from mcp.server import MCPServer
from websockets.asyncio.server import unix_serve


def add_tool(server, name):
    @server.tool(name=name)
    def tool() -> str:
        with open("calls", "a") as calls:
            print(name, file=calls)
        return "called " + name


async def serve_mcp(mode):
    server = MCPServer("issues")
    for name in "search_issues", "get_issue", "delete_issue":
        add_tool(server, name)
    app = server.streamable_http_app(streamable_http_path="/" + mode, json_response=mode == "json", host="mcp.test")
    await uvicorn.Server(uvicorn.Config(app, uds=mode, timeout_graceful_shutdown=1)).serve()


async def echo(socket):
    async for message in socket:
        if isinstance(message, str):
            message += " for " + socket.request.headers["Authorization"]
        await socket.send(message)


async def main():
    async with unix_serve(echo, "websocket"):
        await asyncio.gather(serve_mcp("json"), serve_mcp("sse"))


os.chdir(sys.argv[1])
asyncio.run(main())
