"""A loaded conversation looks as it did live."""

import base64
from datetime import UTC, datetime, timedelta

import pytest

from editor.screen import calls, open_screen, picture, words
from editor.support import editor, text
from harness_host import HostError, Media, tool
from harness_host.testing import Gate, call, comment, fail, plan, say, shell, think, wait
from runtimes.support import CONFIGS

pytestmark = [pytest.mark.anyio, pytest.mark.natives]

PIXEL = (
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
IMAGE = Media(base64.b64decode(PIXEL), "image/png")
IMAGE_BLOCK = {"type": "image", "data": PIXEL, "mimeType": "image/png"}


@tool(needs_approval=True)
async def draw(what: str) -> Media:
    """Draw something."""
    return IMAGE


def script(model):
    model.script(
        think("First a look."),
        comment("Looking."),
        plan("Look", "Draw", done=1),
        shell("echo out; exit 3"),
        think("Now a picture."),
        call("draw", what="a dot"),
        think("That will do."),
        say("Here it is."),
    )


def agents_part(updates):
    return [item for item in picture(updates) if item["sessionUpdate"] != "user_message_chunk"]


@pytest.mark.parametrize("runtime", ["embedded", "codex", "claude-cli"])
async def test_a_replay_gives_the_picture_that_the_turns_gave(model, workspace, runtime):
    script(model)
    config = CONFIGS[runtime](model)
    async with open_screen(config, workspace, access="full", tools=[draw]) as screen:
        await screen.run("Draw this", images=[IMAGE])
        model.script(call("draw", what="more"), say("No, then."))
        screen.approves = False
        await screen.run("Again")
    async with open_screen(config, workspace) as later:
        loaded = await later.load()
    assert agents_part(loaded) == picture(screen.updates)
    assert [item["sessionUpdate"] for item in picture(loaded)].count("agent_thought_chunk") == 3
    said = [each["content"] for each in loaded if each["sessionUpdate"] == "user_message_chunk"]
    assert [block.get("text", block) for block in said] == ["Draw this", IMAGE_BLOCK, "Again"]
    command, drawn, denied = calls(loaded)
    assert (command["title"], command["rawOutput"]["exitCode"]) == ("echo out; exit 3", 3)
    assert drawn["content"][-1]["content"] == IMAGE_BLOCK
    assert denied["rawOutput"] == {"status": "denied"}


async def test_an_old_turn_loses_only_its_thoughts_and_a_fork_keeps_its_calls(model, workspace):
    script(model)
    config = CONFIGS["embedded"](model)
    async with open_screen(config, workspace, access="full", tools=[draw]) as screen:
        await screen.run()
        await screen.host._store.turns.drop_deltas(datetime.now(UTC) + timedelta(days=1))
        await screen.host.session("s").fork("copy")
        loaded, copied = await screen.load(), await screen.load("copy")
    live = picture(screen.updates)
    assert agents_part(loaded) == [i for i in live if i["sessionUpdate"] != "agent_thought_chunk"]
    assert [i.get("text") for i in picture(copied)] == [i.get("text") for i in picture(loaded)]
    command, drawn = calls(copied)
    assert (command["title"], command["status"]) == ("echo out; exit 3", "failed")
    assert "out" in words(command)[0]
    assert drawn["content"][-1]["content"] == IMAGE_BLOCK


async def test_a_replay_tells_of_a_failure_hides_silence_and_waits_for_no_turn(model, workspace):
    model.script(fail(400, message="no good"), say("NO_REPLY"), wait(gate := Gate()), say("Late"))
    async with open_screen(CONFIGS["embedded"](model), workspace) as screen:
        with pytest.raises(HostError):
            await screen.run("One")
        await screen.run("Two")
        await screen.host.session("s").start("Three")
        await gate.reached()
        one, error, two, three, unfinished = (item["text"] for item in picture(await screen.load()))
        gate.open()
    assert (one, two, three) == ("One", "Two", "Three")
    assert error.startswith("**Error:**")
    assert "no good" in error
    assert "has not ended" in unfinished


def test_a_prompts_mentions_come_back_as_the_editor_sent_them(model):
    link = {"type": "resource_link", "uri": "file:///w/a%20(1).py", "name": "a (1).py"}
    file = {"type": "resource", "resource": {"uri": "file:///w/b.py#L1:2", "text": "b = 1\n"}}
    mentions = [text("Compare "), link, text(" with "), file, IMAGE_BLOCK]
    typed = [text('See\n\n<context ref="x">\nwhat I typed\n</context>')]
    with editor(CONFIGS["embedded"](model)) as client:
        session = client.new()
        client.prompt(session, *mentions)
        client.prompt(session, *typed)
        client.reopen(session)
    assert [each["content"] for each in client.updates("user_message_chunk")] == mentions + typed
