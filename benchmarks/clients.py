"""The contestants behind one interface. Each imports its library only when it is opened.

A conversation is an async function: give it a prompt, and it returns how many deltas it read.
`stall`, if given, is awaited after the first delta.
"""

import json
import os
from contextlib import asynccontextmanager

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

    provider = {"baseUrl": url, "apiKey": "made-up", "agentRuntime": {"id": "codex"}}
    config = {
        "models": {"providers": {"local": provider}},
        "harnesses": {"codex": {"command": command}},
    }
    async with Host(config, model="local/gpt-5.5", **options) as host:
        yield converse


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
