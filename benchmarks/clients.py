"""The contestants behind one interface. Each imports its library only when it is opened.

A conversation is an async function: give it a prompt, and it returns how many deltas it read.
`stall`, if given, is awaited after the first delta.
"""

import json
import os
from contextlib import asynccontextmanager

MODEL = "local/gpt-5.5"
DELTA = "item/agentMessage/delta"
ECHOED = {"success": True, "contentItems": [{"type": "inputText", "text": "echo"}]}


@asynccontextmanager
async def ours(command, url, *, with_tool=False):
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

    async with Host(_our_config(command, url), model=MODEL, **options) as host:
        yield converse


@asynccontextmanager
async def submitted(command, url):
    """Ours, with `harness-host worker` in another process. It reads no deltas."""
    import subprocess
    import sys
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
        json.dump(_our_config(command, url), file)
    program = Path(sys.executable).with_name("harness-host")
    arguments = [program, "--config", "config.json", "worker"]
    with open("worker.log", "w") as log, subprocess.Popen(arguments, stderr=log) as worker:
        try:
            async with Host("config.json", model=MODEL) as host:
                yield converse
        except TimeoutError:
            sys.exit(f"the worker did not end a turn, and said:\n{Path(log.name).read_text()}")
        finally:
            worker.terminate()


def _our_config(command, url):
    provider = {"baseUrl": url, "apiKey": "made-up", "agentRuntime": {"id": "codex"}}
    return {
        "models": {"providers": {"local": provider}},
        "harnesses": {"codex": {"command": command}},
    }


def _sdk_config(command, url):
    from openai_codex import CodexConfig

    settings = {
        "model": "gpt-5.5",
        "model_provider": "local",
        "model_providers.local.name": "local",
        "model_providers.local.base_url": url,
        "model_providers.local.wire_api": "responses",
        "chatgpt_base_url": url,
        "check_for_update_on_startup": False,
        "analytics.enabled": False,
        "features.plugins": False,
        "features.apps": False,
        "features.shell_snapshot": False,
    }
    flags = [part for k, v in settings.items() for part in ("-c", f"{k}={json.dumps(v)}")]
    return CodexConfig(launch_args_override=(*command, *flags))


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
