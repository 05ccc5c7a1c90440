// Scripting both test doubles from Node: `node --test examples/doubles.test.mjs`.
// It needs only `fake-codex` and `harness-host` on PATH.
import assert from "node:assert/strict";
import { execFile, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import test from "node:test";
import { promisify } from "node:util";

/** Starts a double on a script, in a scratch folder. Both go when the test ends. */
function start(t, command, words, steps) {
  const folder = mkdtempSync(join(tmpdir(), "doubles-"));
  const [script, log] = [join(folder, "script.json"), join(folder, "log.jsonl")];
  writeFileSync(script, JSON.stringify(steps));
  const child = spawn(command, [...words, "--script", script, "--log", log], {
    stdio: ["pipe", "pipe", "inherit"],
  });
  const closed = once(child, "close");
  t.after(async () => {
    child.kill();
    await closed;
    rmSync(folder, { recursive: true });
  });
  const lines = createInterface({ input: child.stdout })[Symbol.asyncIterator]();
  return {
    folder,
    send: (message) => child.stdin.write(`${JSON.stringify(message)}\n`),
    receive: async () => JSON.parse((await lines.next()).value),
    logged: () => readFileSync(log, "utf8").trim().split("\n").map((line) => JSON.parse(line)),
  };
}

test("a client of Codex gets an approval and an answer from fake-codex", async (t) => {
  const codex = start(t, "fake-codex", ["app-server"], [
    { shell: "git push", approval: "It needs the network", output: "pushed" },
    { wait: "go" },
    { say: "It is pushed." },
  ]);
  async function until(isWanted) {
    for (;;) {
      const message = await codex.receive();
      if (isWanted(message)) return message;
    }
  }
  async function request(id, method, params) {
    codex.send({ id, method, params });
    return (await until((message) => message.id === id && !message.method)).result;
  }
  const completed = (type) => until((m) => m.method === "item/completed" && m.params.item.type === type);

  await request(1, "initialize", { clientInfo: { name: "my-client", version: "1" } });
  codex.send({ method: "initialized" });
  const { thread } = await request(2, "thread/start", { approvalPolicy: "on-request" });
  await request(3, "turn/start", { threadId: thread.id, input: [{ type: "text", text: "Push" }] });

  const asked = await until((m) => m.method === "item/commandExecution/requestApproval");
  assert.match(asked.params.command, /git push/);
  codex.send({ id: asked.id, result: { decision: "accept" } });
  assert.equal((await completed("commandExecution")).params.item.aggregatedOutput, "pushed");

  writeFileSync(join(codex.folder, "go"), ""); // This lets the script past its `wait`.
  assert.equal((await completed("agentMessage")).params.item.text, "It is pushed.");
  assert.ok(codex.logged().some((row) => row.method === "turn/start"));
});

test("a real runtime runs the command that the scripted model asks for", async (t) => {
  const model = start(t, "harness-host", ["scripted-model", "--json"], [
    { shell: "echo $((6 * 7))" },
    { say: "It is 42." },
  ]);
  const config = join(model.folder, "config.json");
  writeFileSync(config, JSON.stringify((await model.receive()).config));

  const words = ["run", "--config", config, "--access", "full", "What is six times seven?"];
  const env = { ...process.env, HARNESS_HOST_HOME: join(model.folder, "state") };
  const { stdout } = await promisify(execFile)("harness-host", words, { cwd: model.folder, env });

  assert.equal(stdout.trim(), "It is 42.");
  const [first, second] = model.logged();
  assert.equal(first.prompt, "What is six times seven?");
  assert.match(second.toolResults[0], /42/);
});
