"""AG-UI on `harness-host serve --http`, with real Codex."""

import os
import re
import subprocess

import pytest

import programs
from harness_host.testing import comment, question, say, shell
from manual.pages import Example, runs
from manual.shell import install_new_node, search_path
from manual.unrun import runnable
from web.ag_ui import MODULES, FrontEnd, at_once, outcome, resolved, streamed, user
from web.command import TOKEN, server
from web.support import Client


@pytest.mark.natives
@runs(code=Example("js", "new HttpAgent("), lines=Example("sh", "node chat.mjs"))
def test_the_manuals_example_asks_and_goes_on(code, lines, model, workspace):
    model.script(
        question("Which name?", "notes", "todo"),
        shell("touch notes.txt", approval="May I?"),
        say("It is there."),
    )
    (workspace / "chat.mjs").write_text(code)
    install_new_node()
    (workspace / "node_modules").symlink_to(programs.installed(MODULES))
    with server("--cwd", workspace) as serving:
        command = ["bash", "-ec", runnable(lines).replace("http://127.0.0.1:8000", serving.url)]
        env = {**os.environ, "HARNESS_HOST_TOKEN": TOKEN, "PATH": search_path()}
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=workspace, env=env, stdin=pipe, stdout=pipe) as chat:
            shown = b""
            for prompts, reply in enumerate([b"1\n", b"yes\n"], 1):
                while shown.count(b"\n> ") < prompts:
                    shown += (more := chat.stdout.read1())
                    assert more, shown
                chat.stdin.write(reply)
                chat.stdin.flush()
            shown += chat.communicate(timeout=60)[0]
    assert re.search("(?s)Which name.*touch notes.txt.*It is there.$", shown.decode())
    assert (chat.returncode, (workspace / "notes.txt").exists()) == (0, True)


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_chat_outlives_a_server_that_stops_and_one_that_is_killed(model, workspace):
    touch = shell("touch made", approval="May I?")
    model.script(comment("Making it."), touch, touch, say("Done."))
    front = FrontEnd(token=TOKEN)

    async def stop(_):
        first.terminate()

    with server("--no-worker") as first:
        async with Client(first.url) as front.client:
            assert outcome(await front.say("Make it", on_start=stop)) == "aborted"
        first.exit_code()
    with server("--cwd", workspace) as second:
        async with Client(second.url) as front.client:
            assert outcome(await front.run()) == "interrupt"
    with server("--cwd", workspace) as third:
        async with Client(third.url) as front.client:
            resume = [resolved(front.pending[0], approved=True)]
            assert outcome(await front.run(resume=resume)) == "success"
    texts = [text for _, text in front.chat("assistant")]
    assert texts == ["Making it.", "exec", "exec", "Done."]
    assert (workspace / "made").exists()


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_same_request_to_two_servers_at_once_runs_one_turn(model, workspace):
    model.script(say("First."), say("Second."))
    history = [user("Hello")]
    with server("--cwd", workspace) as one, server("--cwd", workspace) as other:
        async with Client(one.url) as first, Client(other.url) as second:
            for reply in ("First.", "Second."):  # The second request regenerates.
                runs = await at_once([first, second] * 3, history, TOKEN, runId=reply)
                assert {(outcome(run), streamed(run)) for run in runs} == {("success", reply)}
    assert len(model.requests) == 2
