"""The contestants behind one interface. Each imports its library only when it is opened.

A conversation is an async function: give it a prompt, and it returns how many deltas it read.
`stall`, if given, is awaited after the first delta.
"""

import json
import os
import sys
from contextlib import AsyncExitStack, asynccontextmanager

HARNESS_HOST = os.path.join(os.path.dirname(sys.executable), "harness-host")
MODELS = {"codex": "gpt-5.5", "claude-cli": "claude-sonnet-4-5", "embedded": "claude-sonnet-4-5"}
KEY = "made-up"
DELTA = "item/agentMessage/delta"
ECHOED = {"success": True, "contentItems": [{"type": "inputText", "text": "echo"}]}


@asynccontextmanager
async def ours(command, url, *, runtime="codex", with_tool=False):
    from harness_host import Host, events

    options = {}
    if with_tool:
        from harness_host import tool

        @tool
        async def echo(n: int) -> str:
            """Answer at once."""
            return "echo"

        options["tools"] = [echo]

    async def converse():
        session = host.session(os.urandom(8).hex())

        async def turn(prompt, stall=None):
            deltas = 0
            async with session.stream(prompt) as stream:
                async for event in stream:
                    if isinstance(event, events.TextDelta):
                        deltas += 1
                        if stall and deltas == 1:
                            await stall()
            return deltas

        return turn

    async with Host(our_config(command, url, runtime), **options) as host:
        yield converse


@asynccontextmanager
async def submitted(command, url):
    """Ours, with `harness-host worker` in another process. It reads no deltas."""
    import subprocess
    from pathlib import Path

    import anyio

    from harness_host import Host

    async def converse():
        session = host.session(os.urandom(8).hex())

        async def turn(prompt):
            with anyio.fail_after(60):  # Or a worker that could not start would hang the run.
                await (await session.submit(prompt)).wait()
            return 0

        return turn

    with open("config.json", "w") as file:
        json.dump(our_config(command, url), file)
    arguments = [HARNESS_HOST, "--config", "config.json", "worker"]
    state = os.path.abspath("submitted")  # Direct turns on the same store would wake the worker.
    env = os.environ | {"HARNESS_HOST_HOME": state}
    with open("worker.log", "w") as log, subprocess.Popen(arguments, stderr=log, env=env) as worker:
        try:
            async with Host("config.json", state_dir=state) as host:
                yield converse
        except TimeoutError:
            sys.exit(f"the worker did not end a turn, and said:\n{Path(log.name).read_text()}")
        finally:
            worker.terminate()


def our_config(command, url, runtime="codex"):
    provider = {"baseUrl": f"{url}/v1", "apiKey": KEY, "agentRuntime": {"id": runtime}}
    if runtime != "codex":
        provider |= {"baseUrl": url, "api": "anthropic-messages"}
    return {
        "models": {"providers": {"local": provider}},
        "agents": {"defaults": {"model": f"local/{MODELS[runtime]}"}},
        "harnesses": {runtime: {"command": command}} if command else {},
    }


def codex_flags(url):
    """They send Codex to the scripted model, and turn off what would wait for the internet."""
    settings = {
        "model": MODELS["codex"],
        "model_provider": "local",
        "model_providers.local.name": "local",
        "model_providers.local.base_url": f"{url}/v1",
        "model_providers.local.wire_api": "responses",
        "chatgpt_base_url": f"{url}/v1",
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "features.plugins": False,
        "features.apps": False,
        "features.shell_snapshot": False,
    }
    return [part for k, v in settings.items() for part in ("-c", f"{k}={json.dumps(v)}")]


def _sdk_config(command, url):
    from openai_codex import CodexConfig

    return CodexConfig(launch_args_override=(*command, *codex_flags(url)))


@asynccontextmanager
async def sdk_sync(command, url, *, with_tool=False):
    """It never really awaits, so it runs without an event loop."""
    from openai_codex import Codex

    async def converse():
        thread = codex.thread_start()

        async def turn(prompt):
            return sum(event.method == DELTA for event in thread.turn(prompt).stream())

        return turn

    with Codex(_sdk_config(command, url)) as codex:
        if with_tool:  # The SDK has no public way to serve a tool.
            codex._client._approval_handler = lambda method, params: ECHOED
        yield converse


@asynccontextmanager
async def sdk_async(command, url):
    from openai_codex import AsyncCodex

    async def converse():
        thread = await codex.thread_start()

        async def turn(prompt, stall=None):
            deltas = 0
            async for event in (await thread.turn(prompt)).stream():
                if event.method == DELTA:
                    deltas += 1
                    if stall and deltas == 1:
                        await stall()
            return deltas

        return turn

    async with AsyncCodex(_sdk_config(command, url)) as codex:
        yield converse


@asynccontextmanager
async def claude_sdk(command, url):
    from claude_agent_sdk import ClaudeAgentOptions, ClaudeSDKClient, StreamEvent

    options = ClaudeAgentOptions(
        cli_path=command[0],
        model=MODELS["claude-cli"],
        system_prompt={"type": "preset", "preset": "claude_code"},
        include_partial_messages=True,
        env={
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": KEY,
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        },
    )

    async def converse():
        client = await clients.enter_async_context(ClaudeSDKClient(options))

        async def turn(prompt):
            await client.query(prompt)
            *messages, result = [message async for message in client.receive_response()]
            assert not result.is_error, result
            events = [message.event for message in messages if isinstance(message, StreamEvent)]
            return sum(event["type"] == "content_block_delta" for event in events)

        return turn

    async with AsyncExitStack() as clients:
        yield converse


@asynccontextmanager
async def bare_loop(url):
    """A chat on a provider's package alone. A conversation starts from (prompt, answer) pairs.

    It uses `anthropic`, which is the harder one to match: `openai` spends longer on a long history.
    """
    from anthropic import AsyncAnthropic

    def remember(history, prompt, answer):
        history += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]

    async def converse(earlier):
        history = []
        for pair in earlier:
            remember(history, *pair)

        async def turn(prompt):
            stream = await client.messages.create(
                model=MODELS["embedded"],
                messages=[*history, {"role": "user", "content": prompt}],
                max_tokens=8192,
                stream=True,
            )
            deltas = [e.delta.text async for e in stream if e.type == "content_block_delta"]
            remember(history, prompt, "".join(deltas))
            return len(deltas)

        return turn

    async with AsyncAnthropic(base_url=url, api_key=KEY) as client:
        yield converse
