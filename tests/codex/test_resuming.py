"""A thread is resumed only if it has what the transcript has."""

import json
import subprocess

import anyio
import pytest

import programs
from codex.support import conversation
from harness_host import tool
from harness_host.errors import ModelError
from harness_host.testing import fail, say

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

SAID = ["one", "re: one", "two", "re: two", "three", "re: three"]


def echo(request):
    return say(f"re: {request.prompt}")


def cut_before(lines, words):
    return lines[: next(n for n, line in enumerate(lines) if words in line)]


def without_turn_two(lines):
    starts = [n for n, line in enumerate(lines) if b'"task_started"' in line]
    return lines[: starts[1]] + lines[starts[2] :]


DAMAGES = {
    "last-answer-lost": lambda lines: cut_before(lines, b"re: three"),
    "last-line-torn": lambda lines: [*cut_before(lines, b"re: three"), b'{"timestamp":"20'],
    "middle-turn-lost": without_turn_two,
    "middle-lines-torn": lambda lines: [x[:40] if b"re: two" in x else x for x in lines],
}


@pytest.mark.parametrize("damage", DAMAGES)
async def test_a_thread_whose_file_lacks_an_answer_is_rebuilt_once(open_host, model, home, damage):
    model.script(default=echo)
    async with open_host() as host:
        for prompt in SAID[::2]:
            await host.session("s").run(prompt)
    (file,) = (home / "state").rglob("rollout-*")
    file.write_bytes(b"".join(DAMAGES[damage](file.read_bytes().splitlines(keepends=True))))
    threads = []
    for prompt in ("four", "five"):
        async with open_host() as host:
            threads.append((await host.session("s").run(prompt)).thread)
        assert conversation(model.requests[-1], *SAID) == SAID
    assert threads == ["rebuilt", "resumed"]


async def test_a_failed_turn_and_a_compaction_leave_the_thread_whole(open_host, model):
    model.script(say("fine"), fail(400))
    async with open_host() as host:
        session = host.session("s")
        await session.run("one")
        with pytest.raises(ModelError):
            await session.run("two")
        await session.compact()
    async with open_host() as host:
        assert (await host.session("s").run("three")).thread == "resumed"


@pytest.mark.parametrize("restart", [False, True], ids=["same-host", "new-host"])
async def test_a_compaction_holds_although_turns_bring_their_own_tools(open_host, model, restart):
    @tool
    def order() -> str:
        """Look up an order."""

    model.script(say("LONG-ANSWER"), say("SUMMARY"))
    async with open_host() as host:
        await host.session("s").run("one", tools=[order])
        if not restart:
            await host.session("s").compact()
    async with open_host() as host:
        if restart:
            await host.session("s").compact()
        result = await host.session("s").run("two", tools=[order])
    sent = json.dumps(model.requests[-1].body)
    assert (result.thread, "SUMMARY" in sent, "LONG-ANSWER" in sent) == ("resumed", True, False)
    assert "order" in model.requests[-1].tools


async def test_first_runs_on_a_new_state_directory_all_succeed(model, codex_command, home):
    config, answers = home / "config.json", []
    config.write_text(json.dumps(model.config("codex", codex_command)))

    async def run():
        command = [programs.HARNESS_HOST, "run", "--config", str(config), "hi"]
        answers.append((await anyio.run_process(command, stdin=subprocess.DEVNULL)).stdout)

    async with anyio.create_task_group() as group:
        for _ in range(6):
            group.start_soon(run)
    assert answers == [b"ok\n"] * 6
