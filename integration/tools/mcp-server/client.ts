// usage: deno run --allow-all client.ts CALLS COMMAND [ARGUMENT...]
//
// Starts COMMAND as an MCP server, with the official SDK's client. It prints the server's name and tools, and then a
// line for each call in CALLS, which is a JSON list of {name, arguments}.

import { Client } from "@modelcontextprotocol/sdk/client/index.js";
import { StdioClientTransport } from "@modelcontextprotocol/sdk/client/stdio.js";
import type { CallToolResult } from "@modelcontextprotocol/sdk/types.js";

const [calls, command, ...args] = Deno.args;
const client = new Client({ name: "test", version: "1.0.0" });
await client.connect(new StdioClientTransport({ command, args, env: Deno.env.toObject() }));

const { tools } = await client.listTools();
console.log(`${client.getServerVersion()?.name}:`, ...tools.map((tool) => tool.name).sort());

for (const call of JSON.parse(calls)) {
  const result = await client.callTool(call) as CallToolResult;
  const text = result.content.map((part) => part.type === "text" ? part.text : "").join("").trim();
  console.log(result.isError ? `error: ${text}` : text);
}
await client.close();
