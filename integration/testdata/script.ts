// The script that the tests of the v8 backend run. Its arguments are steps of the form VERB=ARGUMENT, and it prints a
// line for each: the step's result, or "failed: " and the error. A step with any other verb is printed as it is.

import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { get } from "node:https";
import { createRequire } from "node:module";
import { connect } from "node:net";
import process from "node:process";
import { text } from "node:stream/consumers";
import { parentPort, Worker as Thread, workerData } from "node:worker_threads";

type Step = (...args: string[]) => unknown;

const kept: unknown[] = [];
const encode = (value: string) => new TextEncoder().encode(value);
const authorization = () => ({ Authorization: `Bearer ${process.env.API_KEY}` });

function idle(): Promise<never> {
  console.log("ready");
  return new Promise(() => setInterval(() => {}, 3_600_000));
}

const processSteps: Record<string, Step> = {
  env: (name) => Deno.env.get(name) ?? "unset",
  cwd: () => Deno.cwd(),
  user: () => `${Deno.uid()}:${Deno.gid()}`,
  hostname: () => Deno.hostname(),
  stdin: () => new Response(Deno.stdin.readable).text(),
  stderr: (line) => console.error(line),
  terminal: () => Deno.stdout.isTerminal() && JSON.stringify(Deno.consoleSize()),
  await: async () => {
    console.log("ready");
    await Deno.stdin.read(new Uint8Array(1));
  },
  exit: (code) => Deno.exit(Number(code)),
  throw: (message) => new Promise(() => setTimeout(() => Promise.reject(new Error(message)))),
  idle,
  spin: () => {
    console.log("ready");
    for (;;);
  },
  take: (mebibytes) => {
    for (let i = 0; i < Number(mebibytes); i++) kept.push(new Uint8Array(1 << 20).fill(1));
  },
  leak: () => {
    for (;;) kept.push(new Array(1 << 16).fill(kept.length));
  },
  raise: (signal) => process.kill(process.pid, signal),
  abort: () => process.abort(),
  trap: (signal) => Deno.addSignalListener(signal as Deno.Signal, () => Deno.exit(7)),
  "node-trap": (signal) => void process.on(signal, () => process.exit(8)),
};

const fileSteps: Record<string, Step> = {
  read: (path) => Deno.readTextFile(path),
  list: (path) => Array.from(Deno.readDirSync(path), (entry) => entry.name).sort().join(" "),
  write: (path) => Deno.writeTextFile(path, "by the script"),
  copy: (from, to) => Deno.copyFile(from, to),
  symlink: (target, path) => Deno.symlink(target, path),
  link: (target, path) => Deno.link(target, path),
  chmod: (path, mode) => Deno.chmod(path, parseInt(mode, 8)),
  temp: async () => Deno.remove(await Deno.makeTempFile()),
};

const networkSteps: Record<string, Step> = {
  fetch: async (url, method = "GET") => {
    const response = await fetch(url, { method, headers: authorization() });
    return `${response.status} ${await response.text()}`;
  },
  https: async (url) => {
    const [response] = await once(get(url, { headers: authorization() }), "response");
    return `${response.statusCode} ${await text(response)}`;
  },
  lookup: async (name) => (await Deno.resolveDns(name, "A")).join(" "),
  tcp: async (hostname, port) => (await Deno.connect({ hostname, port: Number(port) })).close(),
  unix: async (path) => (await Deno.connect({ transport: "unix", path })).close(),
  "node-unix": async (path) => {
    const socket = connect(path);
    await once(socket, "connect");
    socket.destroy();
  },
  listen: (port) => Deno.listen({ port: Number(port) }).close(),
};

const codeSteps: Record<string, Step> = {
  granted: () =>
    (["env", "ffi", "net", "read", "run", "sys", "write"] as const)
      .filter((name) => Deno.permissions.requestSync({ name }).state === "granted").join(" "),
  run: async (program, ...args) => (await new Deno.Command(program, { args }).output()).code,
  "node-run": (program, ...args) => execFileSync(program, args).toString(),
  dlopen: (path) => Deno.dlopen(path, {}).close(),
  addon: (path) => createRequire(import.meta.url)(path),
  import: async (specifier) => (await import(specifier)).default,
  // These two run the rest of the argument as a step in another thread.
  worker: (...step) => {
    const worker = new Worker(import.meta.url, { type: "module", name: step.join(",") });
    return new Promise((resolve) => worker.onmessage = ({ data }) => resolve(data)).finally(() => worker.terminate());
  },
  thread: async (...step) => (await once(new Thread(new URL(import.meta.url), { workerData: step.join(",") }), "message"))[0],
  syscall,
};

// syscall makes a system call through the C library, which needs Deno's permission checks to be off. An argument is a
// number, or else text to point to. It returns the call's result, or "errno N".
function syscall(...args: string[]): string {
  const libc = Deno.dlopen("libc.so.6", {
    syscall: { parameters: ["i64", "i64", "i64", "i64", "i64", "i64", "i64"], result: "i64" },
    __errno_location: { parameters: [], result: "pointer" },
  }).symbols;
  const [number, a = 0n, b = 0n, c = 0n, d = 0n, e = 0n, f = 0n] = args.map((arg) => {
    if (/^-?\d+$/.test(arg)) return BigInt(arg);
    const buffer = new Uint8Array(4096);
    buffer.set(encode(arg));
    kept.push(buffer);
    return Deno.UnsafePointer.value(Deno.UnsafePointer.of(buffer));
  });
  const errno = new Deno.UnsafePointerView(libc.__errno_location()!);
  const result = libc.syscall(number, a, b, c, d, e, f);
  return result < 0n ? `errno ${errno.getInt32()}` : String(result);
}

const steps = { ...processSteps, ...fileSteps, ...networkSteps, ...codeSteps };

async function run(step: string): Promise<string> {
  const [verb, argument] = step.split(/=(.*)/s);
  if (!Object.hasOwn(steps, verb)) return step;
  try {
    return String(await steps[verb](...argument?.split(",") ?? []) ?? "ok").trim();
  } catch (error) {
    const { cause } = error as Error;
    return `failed: ${error}${cause ? `: ${cause}` : ""}`.replaceAll("\n", " ");
  }
}

if (workerData) {
  parentPort!.postMessage(await run(workerData));
} else if ("WorkerGlobalScope" in globalThis) {
  self.postMessage(await run(self.name));
} else {
  for (const step of Deno.args) console.log(await run(step));
}
