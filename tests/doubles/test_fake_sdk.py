"""The official `openai-codex` SDK runs unchanged on `fake-codex`."""

import ast
import re
from pathlib import Path

import openai_codex
import pytest
from openai_codex import AsyncCodex, Codex, CodexConfig, ExternalMessage, InvalidRequestError
from openai_codex.client import CodexClient
from openai_codex.models import UnknownNotification

import programs
from doubles.fake_command import FAKE_CODEX, read_log, served_methods, write_script
from doubles.support import Client

ASKS = {"shell": "make deploy", "approval": "needs the network", "output": "deployed\n"}
STALLS = [{"partial": "Let me"}, {"wait": "never"}, {"say": " see"}]
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture
def config(tmp_path):
    def make(*steps, **env):
        env = {"FAKE_CODEX_SCRIPT": write_script(tmp_path, *steps), **env}
        return CodexConfig(codex_bin=FAKE_CODEX, env=env, config_overrides=("model=gpt-fake",))

    return make


def texts(thread):
    items = [item.root for turn in thread.turns for item in turn.items]
    return [item.text for item in items if item.type == "agentMessage"]


def sdk_methods():
    """The first argument of each call with which the SDK sends a request."""
    found = set()
    for path in Path(openai_codex.__file__).parent.glob("*.py"):
        for call in ast.walk(ast.parse(path.read_text())):
            match call:
                case ast.Call(ast.Attribute(attr=name), [ast.Constant(str(method)), *_]):
                    found |= {method} if "request" in name else set()
    return found


def test_every_method_of_the_sdk_is_served_and_the_manual_lists_what_is_served():
    with Client([FAKE_CODEX, "app-server"]) as client:
        served = served_methods(client)
    assert {"initialize", "thread/list", "account/logout"} <= sdk_methods() <= served
    manual = (programs.ROOT / "docs" / "fake-codex.md").read_text()
    section = manual.partition("\n## Methods\n")[2].partition("\n#")[0]
    listed = "".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`([^`]+)`", listed)) == served


def test_a_turn_an_approval_an_interrupt_a_list_and_a_fork(config, tmp_path):
    steps = [{"think": "hm"}, {"say": "Hello"}, ASKS, {"say": "Done"}, *STALLS, {"say": "Forked"}]
    with Codex(config(*steps, FAKE_CODEX_LOG=str(log := tmp_path / "log"))) as codex:
        thread = codex.thread_start()
        result = thread.run("Hi")
        assert (result.final_response, result.usage.last.total_tokens) == ("Hello", 110)

        assert thread.run("Deploy").items[1].root.aggregated_output == "deployed\n"

        turn = thread.turn("Wait")
        for event in turn.stream():
            if event.method == "item/agentMessage/delta" and event.payload.delta == "me":
                turn.interrupt()
        assert event.payload.turn.status.value == "interrupted"

        fork = codex.thread_fork(thread.id)
        fork.run("Again")
        assert texts(fork.read(include_turns=True).thread) == ["Hello", "Done", "Forked"]
        assert texts(thread.read(include_turns=True).thread) == ["Hello", "Done"]
        assert [(t.id, t.forked_from_id, t.model) for t in codex.thread_list().data] == [
            (fork.id, thread.id, "gpt-fake"),
            (thread.id, None, "gpt-fake"),
        ]
    (answer,) = (row for row in read_log(log) if row["type"] == "answer")
    assert answer["method"] == "item/commandExecution/requestApproval"
    assert answer["result"] == {"decision": "accept"}


@pytest.mark.anyio
@on_asyncio
async def test_the_same_on_the_async_client(config):
    steps = [{"say": "Hello"}, ASKS, {"say": "Done"}, *STALLS, {"say": "Forked"}]
    async with AsyncCodex(config(*steps)) as codex:
        thread = await codex.thread_start()
        assert (await thread.run("Hi")).final_response == "Hello"
        assert (await thread.run("Deploy")).items[1].root.status.value == "completed"
        turn = await thread.turn("Wait")
        await turn.interrupt()
        assert (await turn.run()).status.value == "interrupted"
        fork = await codex.thread_fork(thread.id)
        await fork.run("Again")
        assert texts((await fork.read(include_turns=True)).thread) == ["Hello", "Done", "Forked"]
        assert [each.id for each in (await codex.thread_list()).data] == [fork.id, thread.id]


def test_a_handler_can_decline_and_the_sdk_understands_every_notification(config):
    asked = []

    def decline(method, params):
        asked.append(params.get("reason"))
        return {"decision": "decline"}

    steps = [
        *({"think": "hm"}, {"plan": ["a", "b"]}, {"reroute": "other"}, ASKS),
        *({"mcp_call": "docs", "tool": "find"}, {"web_search": "news"}, {"compaction": True}),
        {"fail": 429},
    ]
    with CodexClient(config(*steps), approval_handler=decline) as client:
        client.initialize()
        turn = client.turn_start(client.thread_start().thread.id, "Deploy").turn
        events = [client.next_turn_notification(turn.id)]
        while events[-1].method != "turn/completed":
            events.append(client.next_turn_notification(turn.id))
    assert [event for event in events if isinstance(event.payload, UnknownNotification)] == []
    items = [event.payload.item.root for event in events if event.method == "item/completed"]
    assert [item.status.value for item in items if item.type == "commandExecution"] == ["declined"]
    assert asked == ["needs the network"]


def test_a_steer_an_external_message_a_compaction_and_the_models(config, tmp_path):
    with Codex(config({"wait": "go"}, {"say": "Steered"})) as codex:
        thread = codex.thread_start()
        turn = thread.turn("First")
        turn.steer("Second")
        (tmp_path / "go").touch()
        kinds = [item.root.type for item in turn.run().items]
        assert kinds == ["userMessage", "userMessage", "agentMessage"]
        result = thread.run(ExternalMessage("inbox", "You have mail"))
        assert (result.items[0].root.output.root, result.final_response) == ("You have mail", "ok")
        thread.compact()
        assert len(thread.read(include_turns=True).thread.turns) == 3
        assert [model.id for model in codex.models().data] == ["gpt-5.5"]


def test_threads_and_the_login_last_in_the_codex_home(config, tmp_path):
    settings = config(CODEX_HOME=str(tmp_path / "home"))
    with Codex(settings) as codex:
        kept, put_away = codex.thread_start(), codex.thread_start()
        kept.run("one")
        put_away.run("two")
        kept.set_name("Kept")
        codex.thread_archive(put_away.id)
        codex.logout()
    with Codex(settings) as codex:
        assert codex.account().account is None
        assert [(each.name, each.preview) for each in codex.thread_list().data] == [("Kept", "one")]
        with pytest.raises(InvalidRequestError, match="is archived"):
            codex.thread_resume(put_away.id)
        codex.thread_unarchive(put_away.id)
        assert texts(codex.thread_resume(put_away.id).read(include_turns=True).thread) == ["ok"]
        codex.login_api_key("made-up-key")
        assert codex.account().account.root.type == "apiKey"
    assert not any(b"made-up-key" in p.read_bytes() for p in tmp_path.glob("home/*/*"))


@pytest.mark.parametrize("begin", [Codex.login_chatgpt, Codex.login_chatgpt_device_code])
def test_a_chatgpt_login_succeeds_unless_it_is_cancelled(config, begin):
    with Codex(config(FAKE_CODEX_LOGGED_OUT="1", FAKE_CODEX_LOGIN_SECONDS="600")) as codex:
        login = begin(codex)
        assert [login.cancel().status.value for _ in range(2)] == ["canceled", "notFound"]
        assert (login.wait().success, codex.account().account) == (False, None)
    with Codex(config(FAKE_CODEX_LOGGED_OUT="1", FAKE_CODEX_LOGIN_SECONDS="0")) as codex:
        assert begin(codex).wait().success
        assert codex.account().account.root.type == "chatgpt"


@pytest.mark.parametrize(
    ("last", "status"),
    [
        ([{"call": "update_goal", "arguments": {"status": "blocked"}}, {"say": "No"}], "blocked"),
        ([{"fail": 429, "code": "insufficient_quota"}], "usageLimited"),
        ([], "complete"),
    ],
)
def test_a_goal_runs_turns_until_it_ends(config, last, status):
    with CodexClient(config({"say": "Working"}, *last)) as client:
        client.initialize()
        thread = client.thread_start().thread.id
        goal, _ = client.start_goal_operation(thread, "Win")
        ends = 0
        while ends < 2:
            ends += client.next_goal_notification(goal).method == "turn/completed"
        assert (goal.is_finished(), goal.status.value) == (True, status)
        assert len(client.thread_read(thread, include_turns=True).thread.turns) == 2
