"""A server that has only the basic methods is enough."""

import json
import sys
from pathlib import Path

import anyio
import pytest

from faults.support import streamed, text_of
from harness_host import Host

pytestmark = pytest.mark.anyio

NOT_FOUND = {"error": {"code": -32601, "message": "no"}}


def config(reply=NOT_FOUND):
    server = str(Path(__file__).with_name("bare_server.py"))
    return {"harnesses": {"codex": {"command": [sys.executable, server, json.dumps(reply)]}}}


async def yes(request):
    return True


@pytest.mark.parametrize(
    "reply",
    [NOT_FOUND, {"error": {"code": -32600, "message": "no"}}, {"result": {}}, {"result": None}],
    ids=["not-found", "invalid", "empty", "null"],
)
@pytest.mark.parametrize("key", [{}, {"apiKey": "sk-made-up"}], ids=["login", "key"])
async def test_turns_run_however_it_answers_other_methods(reply, key):
    providers = {"models": {"providers": {"openai": key}}}
    async with Host(config(reply) | providers, approve=yes) as host:
        answers = [(await host.session("s").run("ls")).text for _ in range(2)]
        assert await host.session("s").delete()
    assert answers == ["thread-1: accept"] * 2


async def test_turns_with_one_id_on_two_threads_keep_their_own_text():
    asked, both, texts = [], anyio.Event(), []

    async def when_both_ask(request):
        asked.append(request)
        if len(asked) == 2:
            both.set()
        await both.wait()
        return True

    async def run():
        seen = await streamed(host)
        texts.append((text_of(seen), seen[-1].result.text))

    async with Host(config(), approve=when_both_ask) as host, anyio.create_task_group() as group:
        group.start_soon(run)
        group.start_soon(run)
    assert sorted(texts) == [("thread-1: accept",) * 2, ("thread-2: accept",) * 2]


@pytest.mark.parametrize("access", ["read-only", "full"])
async def test_nobody_can_approve_a_denied_command_that_no_hook_saw(access):
    async with Host(config() | {"tools": {"deny": ["exec"]}}, approve=yes) as host:
        assert (await host.run("ls", access=access)).text == "thread-1: decline"
