"""usage: use_mcp.py URL

Lists and calls tools with the token in API_KEY, and prints what happens. It does so in one session of the protocol
with a handshake, and again in the newest protocol that the server has.
"""

import asyncio
import os
import sys

from mcp import Client, MCPError
from mcp.client.oauth import BearerAuth


async def main(url):
    for mode in "legacy", "auto":
        async with Client(url, mode=mode, auth=BearerAuth(os.environ["API_KEY"])) as client:
            print(*sorted(tool.name for tool in (await client.list_tools()).tools))
            for tool in "search_issues", "delete_issue", "get_issue":
                try:
                    print((await client.call_tool(tool, {})).content[0].text)
                except MCPError as error:
                    print("error:", error)


asyncio.run(main(sys.argv[1]))
