// An MCP server on the official SDK, which speaks over stdio. It keeps notes in /notes, and calls an API with the token
// in API_KEY.

import { readFile, writeFile } from "node:fs/promises";
import { resolve } from "node:path";
import process from "node:process";

import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import type { CallToolResult } from "@modelcontextprotocol/sdk/types.js";
import { z } from "zod";

function reply(text: string): CallToolResult {
  return { content: [{ type: "text", text }] };
}

// It does not check the name, as a careless server would not. The sandbox has to.
function notePath(name: string): string {
  return resolve("/notes", name);
}

const server = new McpServer({ name: "notes", version: "1.0.0" });

server.registerTool(
  "read_note",
  { description: "Returns a note", inputSchema: { name: z.string() } },
  async ({ name }) => reply(await readFile(notePath(name), "utf8")),
);

server.registerTool(
  "write_note",
  { description: "Saves a note", inputSchema: { name: z.string(), text: z.string() } },
  async ({ name, text }) => {
    await writeFile(notePath(name), text);
    return reply("saved");
  },
);

server.registerTool(
  "call_api",
  { description: "Returns the status and the body of a URL", inputSchema: { url: z.string() } },
  async ({ url }) => {
    const response = await fetch(url, { headers: { Authorization: `Bearer ${process.env.API_KEY}` } });
    return reply(`${response.status} ${await response.text()}`);
  },
);

await server.connect(new StdioServerTransport());
