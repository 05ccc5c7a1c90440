"""Forks, rewinds and `ALWAYS` on every runtime, judged by what the model and the tools get."""

import pytest

from disk import contents
from durable.support import on_disk, refund_tool, talk
from harness_host import ALWAYS, Host
from harness_host.testing import call, say, shell
from runtimes.support import CONFIGS, times_said

pytestmark = pytest.mark.anyio

WORDS = ("aardvark", "bumblebee", "chinchilla", "dormouse", "earthworm")


@pytest.fixture
def anyio_backend():
    """The store's tests cover trio, and each test here starts a real program several times."""
    return "asyncio"


@pytest.fixture
def open_host(runtime, model, workspace):
    return lambda **options: Host(CONFIGS[runtime](model), workspace=workspace, **options)


@pytest.fixture
def ask(model):
    async def ask(session, word):
        """Returns the turn's id, and each word as often as the model was given it."""
        model.script(say(f"Answer {word}."))
        (id,) = await talk(session, f"Question {word}?")
        request = model.requests[-1]
        asked = [w for w in WORDS for _ in range(times_said(request, f"Question {w}?"))]
        answered = [w for w in WORDS for _ in range(times_said(request, f"Answer {w}."))]
        assert answered == [each for each in asked if each != word]
        return id, "".join(each[0] for each in asked)

    return ask


def words_on_disk(home):
    """An ACP agent keeps its transcripts in the user's home, outside the state directory."""
    kept = (data for path, data in contents(home).items() if path.suffix == ".jsonl")
    data = on_disk(home) + b"".join(kept)
    return [word for word in WORDS if word.encode() in data]


async def test_a_fork_has_the_turns_up_to_its_point_and_outlives_its_source(open_host, ask, home):
    async with open_host() as host:
        first, _ = await ask(source := host.session("s"), "aardvark")
        await ask(source, "bumblebee")
        fork = await source.fork("f", at=first)
        assert (await ask(fork, "chinchilla"))[1] == "ac"
        assert (await ask(source, "dormouse"))[1] == "abd"
        await source.delete()
        assert words_on_disk(home) == ["aardvark", "chinchilla"]
    async with open_host() as host:
        assert (await ask(host.session("f"), "earthworm"))[1] == "ace"


async def test_an_undone_turn_reaches_no_model_and_is_erased_with_its_session(open_host, ask, home):
    async with open_host() as host, open_host() as other:
        await ask(session := host.session("s"), "aardvark")
        second, _ = await ask(session, "bumblebee")
        await ask(session, "chinchilla")
        assert await other.session("s").rewind(second) == 2
        assert (await ask(session, "dormouse"))[1] == "ad"
        assert (await ask(session, "earthworm"))[1] == "ade"
        await session.delete()
        assert words_on_disk(home) == []


async def test_always_allows_the_same_tool_call_and_the_same_command_again(
    open_host, model, workspace
):
    asked, ran, marks = [], [], workspace / "marks"

    def approve(request):
        asked.append(request.tool)
        return ALWAYS

    command = shell("echo x >> marks", approval="It writes a file")
    for handler in (approve, None):
        async with open_host(tools=[refund_tool(ran)], approve=handler) as host:
            model.script(call("refund", order=7), command, say("Done."))
            await host.session("s").run("Go")
    assert (asked, ran, marks.read_text()) == (["refund", "exec"], [7, 7], "x\nx\n")
