// Uses what ordinary packages use of Node and Deno, since each may need a system call or a file that the jail lacks. It prints
// the checks that fail, and then "done".

import assert from "node:assert/strict";
import crypto from "node:crypto";
import dgram from "node:dgram";
import dns from "node:dns/promises";
import { once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import type { AddressInfo } from "node:net";
import os from "node:os";
import process from "node:process";
import { DatabaseSync } from "node:sqlite";
import vm from "node:vm";
import zlib from "node:zlib";

const checks: Record<string, () => unknown> = {
  "a temporary directory": () => process.chdir(fs.mkdtempSync(`${os.tmpdir()}/everyday`)),
  "files": async () => {
    fs.mkdirSync("a/b", { recursive: true });
    fs.writeFileSync("a/b/file", "text", { flush: true });
    await fs.promises.cp("a", `${process.cwd()}/copy`, { recursive: true, preserveTimestamps: true });
    fs.renameSync("copy", "moved");
    fs.truncateSync("moved/b/file", 2);
    fs.accessSync("moved/b/file", fs.constants.W_OK);
    assert.equal(fs.readFileSync(fs.realpathSync("moved/b/file"), "utf8"), "te");
    assert(fs.statfsSync(".").blocks > 0);
    fs.rmSync("moved", { recursive: true });
  },
  "a lock": () => Deno.openSync("a/b/file").lock(true),
  "a watch": async () => {
    const watcher = Deno.watchFs(".");
    fs.writeFileSync("watched", "");
    for await (const _ of watcher) break;
  },
  "/dev/null": () => fs.writeFileSync(os.devNull, "text"),
  "SQLite": () => new DatabaseSync("db").exec("pragma journal_mode = wal; create table t (n); insert into t values (1)"),
  "localStorage": () => localStorage.setItem("key", "value"),

  "its own path": () => assert(process.execPath && Deno.execPath()),
  "its title": () => process.title = "tool",
  "its memory and CPU time": () => assert(process.memoryUsage().rss > 0 && process.cpuUsage().user > 0),
  "its user": () => assert(os.userInfo().username === "nobody" && os.homedir()),
  "the host's memory": () => assert(os.totalmem() > 0),
  "the uptime and the load": () => assert(os.uptime() > 0 && os.loadavg().length === 3),
  "the number of CPUs": () => assert(os.availableParallelism() > 0 && navigator.hardwareConcurrency > 0),
  "the time zone": () => assert.equal(new Date(0).getHours(), 9),

  "cryptography": () => assert.equal(crypto.scryptSync("a", crypto.randomBytes(16), 8).length, 8),
  "compression": () => assert.equal(zlib.gunzipSync(zlib.gzipSync("text")).toString(), "text"),
  "generated code": () => assert.equal(vm.runInNewContext("1 + 1"), eval("2")),
  "WebAssembly": () => WebAssembly.instantiate(new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0])),
  "a stack overflow": () => assert.throws(function again() { again(); }, RangeError),

  "localhost": async () => assert(await dns.lookup("localhost")),
  "a server of Deno's": async () => {
    await using server = Deno.serve({ port: 80, onListen() {} }, () => new Response("served"));
    assert.equal(await (await fetch(`http://127.0.0.1:${server.addr.port}/`)).text(), "served");
  },
  "a server of Node's": async () => {
    const server = http.createServer((_, response) => response.end("served")).listen(0);
    await once(server, "listening");
    assert.equal(await (await fetch(`http://127.0.0.1:${(server.address() as AddressInfo).port}/`)).text(), "served");
  },
  "UDP": async () => {
    const socket = dgram.createSocket("udp4").bind(5000, () => socket.send("text", 5000, "127.0.0.1"));
    assert.equal(String((await once(socket, "message"))[0]), "text");
  },
};

for (const [name, check] of Object.entries(checks)) {
  try {
    await check();
  } catch (error) {
    console.log(`${name}: ${(error as Error).stack}`);
  }
}
console.log("done");
process.exit();
