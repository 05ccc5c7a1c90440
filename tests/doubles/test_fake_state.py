"""The fake keeps threads and goals as the real Codex does: both get the same requests."""

import json
import re
import time

import pytest

import programs
from doubles.fake_command import FAKE_CODEX, write_script
from doubles.support import Client, text
from harness_host.testing import ScriptedModel

UNKNOWN = "01900000-0000-7000-8000-000000000000"
NEWS = re.compile(r"thread/(archived|unarchived|deleted|name/updated|goal/updated|goal/cleared)")


class Visit:
    """Notes what a server answers, with names in place of the ids of threads."""

    def __init__(self, client):
        self.client, self.names, self.notes = client, {}, []

    def thread(self, name, *prompts, **params):
        self.names[thread := self.client.thread(**params)] = name
        for prompt in prompts:
            self.client.turn(thread, prompt)
        return thread

    def ask(self, method, name=None, /, **params):
        reply = self.client.request(method, **params)
        result = reply.get("result")
        if name:
            self.names[result["thread"]["id"]] = name
        shown = {key: value for key, value in params.items() if key not in ("cursor", "lastTurnId")}
        self.notes.append([method, shown, reply.get("error") or essence(result)])
        return result

    def told(self):
        self.client.request("model/list")
        news = [m for m in self.client.heard if NEWS.fullmatch(m.get("method", ""))]
        notes = [*self.notes, *([m["method"], m["params"]["threadId"]] for m in news)]
        lines = [json.dumps(note, sort_keys=True) for note in notes]
        return [re.sub("|".join(self.names), lambda m: self.names[m[0]], line) for line in lines]


def essence(result):
    match result:
        case {"data": threads}:
            return [[[each["id"], each["name"]] for each in threads], bool(result["nextCursor"])]
        case {"thread": thread}:
            keys = ("id", "name", "preview", "status", "forkedFromId", "ephemeral", "cwd")
            turns = [[item["type"] for item in turn["items"]] for turn in thread["turns"]]
            return [{key: thread[key] for key in keys}, turns]
        case {"goal": {**goal}}:
            return {key: value for key, value in goal.items() if not key.endswith("At")}
    return result


def browse(visit, folder):
    page = visit.ask("thread/list", limit=1)
    visit.ask("thread/list", limit=1, cursor=page["nextCursor"])
    for params in [
        *({}, {"limit": 0}, {"limit": 2}, {"cursor": "junk"}, {"sortDirection": "asc"}),
        *({"sortKey": key} for key in ("updated_at", "recency_at", "section_position")),
        *({"cwd": cwd} for cwd in (folder, f"{folder}/", [folder, "."], [])),
        *({"searchTerm": term} for term in ("Ban", "ban", "second")),
        *({"modelProviders": names} for names in ([], ["other"], ["scripted"])),
        *({"sourceKinds": kinds} for kinds in ([], ["cli"], ["vscode"])),
        {"archived": True},
    ]:
        visit.ask("thread/list", **params)


def tour(client, folder):
    visit = Visit(client)
    first = visit.thread("FIRST", "Apple")
    time.sleep(1 - time.time() % 1)  # Codex orders threads by the second.
    second = visit.thread("SECOND", "Banana", cwd=folder)
    unused, fleeting = visit.thread("UNUSED"), visit.thread("FLEETING", "Hi", ephemeral=True)
    time.sleep(1 - time.time() % 1)
    client.turn(first, "second")
    browse(visit, folder)

    for thread, name in [(first, " Zed "), (first, " "), (fleeting, "A"), (UNKNOWN, "A")]:
        visit.ask("thread/name/set", threadId=thread, name=name)
    visit.ask("thread/list", searchTerm="Zed")

    turns = visit.ask("thread/read", threadId=first, includeTurns=True)["thread"]["turns"]
    fork = visit.ask("thread/fork", "FORK", threadId=first, lastTurnId=turns[0]["id"])["thread"]
    visit.ask("thread/list")
    client.turn(fork["id"], "Cherry")
    visit.ask("thread/read", threadId=fork["id"], includeTurns=True)
    visit.ask("thread/list")
    visit.ask("thread/fork", "COPY", threadId=first, ephemeral=True, excludeTurns=True)
    visit.ask("thread/fork", threadId=first, ephemeral=True)
    for thread in (unused, fleeting, UNKNOWN):
        visit.ask("thread/fork", threadId=thread)

    visit.ask("thread/archive", threadId=second)
    visit.ask("thread/list", archived=True)
    visit.ask("turn/start", threadId=second, input=text("Hi"))
    for action in ("archive", "read", "resume", "fork", "unarchive", "unarchive", "resume"):
        visit.ask(f"thread/{action}", threadId=second)
    for action in ("delete", "read", "archive"):
        visit.ask(f"thread/{action}", threadId=second)

    for params in [
        {"status": "paused"},
        {"objective": " "},
        {"objective": "Win", "status": "paused"},
    ]:
        visit.ask("thread/goal/set", threadId=first, **params)
    for action in ("get", "clear", "clear", "get"):
        visit.ask(f"thread/goal/{action}", threadId=first)
    for thread in (fleeting, UNKNOWN):
        visit.ask("thread/goal/set", threadId=thread, objective="Win")
    return visit.told()


@pytest.mark.parametrize("release", ["extra", pytest.param("newest", marks=pytest.mark.natives)])
def test_the_fake_answers_as_the_real_program(release, workspace):
    with ScriptedModel() as model:
        provider = f'model_providers.scripted={{name="scripted",base_url="{model.url}/v1"}}'
        settings = ["model=gpt-5.5", "model_provider=scripted", provider, "features.plugins=false"]
        flags = [part for each in [*settings, "analytics.enabled=false"] for part in ("-c", each)]
        with Client([*programs.codex(release), *flags]) as client:
            real = tour(client, str(workspace))
    version = client.greeting["userAgent"].split()[0].removeprefix("test/")
    with Client([FAKE_CODEX, "app-server", "--release", version, *flags]) as client:
        assert tour(client, str(workspace)) == real


def test_pages_cover_every_thread_once_in_both_directions():
    with Client([FAKE_CODEX, "app-server"]) as client:
        threads = [client.thread() for _ in range(30)]
        for thread in threads:
            client.turn(thread)
        first = client.request("thread/list")["result"]
        client.request("thread/archive", threadId=threads[-1])
        last = client.request("thread/list", cursor=first["nextCursor"])["result"]
        back = client.request("thread/list", cursor=last["backwardsCursor"], sortDirection="asc")
    assert [each["id"] for each in first["data"] + last["data"]] == threads[::-1]
    assert (len(first["data"]), last["nextCursor"]) == (25, None)
    assert [each["id"] for each in back["result"]["data"]] == threads[4:-1]


def test_only_the_writer_of_a_thread_may_archive_it(tmp_path):
    command = [FAKE_CODEX, "app-server", "--threads", tmp_path]
    with Client(command) as other:
        with Client(command) as writer:
            writer.turn(thread := writer.thread())
            assert "active writer" in str(other.request("thread/archive", threadId=thread))
        assert other.request("thread/archive", threadId=thread)["result"] == {}


def test_a_goal_stops_at_its_token_budget(tmp_path):
    script = write_script(tmp_path, *[{"say": "Working"}] * 5)
    with Client([FAKE_CODEX, "app-server", "--script", script]) as client:
        thread = client.thread()
        client.request("thread/goal/set", threadId=thread, objective="Win", tokenBudget=200)
        client.until(lambda _: len(client.notified("turn/completed")) == 2)
        goal = client.request("thread/goal/get", threadId=thread)["result"]["goal"]
    assert (goal["status"], goal["tokensUsed"]) == ("budgetLimited", 220)


def test_archiving_a_thread_interrupts_its_turn(tmp_path):
    script = write_script(tmp_path, {"wait": "never"})
    with Client([FAKE_CODEX, "app-server", "--script", script]) as client:
        turn = client.start(thread := client.thread())
        client.request("thread/archive", threadId=thread)
        assert client.ended(turn)["status"] == "interrupted"


def test_a_bad_request_is_refused_and_the_fake_goes_on(tmp_path):
    (outside := tmp_path / "outside.jsonl").write_text("{}\n")
    with Client([FAKE_CODEX, "app-server", "--threads", tmp_path / "threads"]) as client:
        thread = client.thread()
        for method, params, cause in [
            ("thread/list", {"limit": "ten"}, "$.limit"),
            ("thread/start", {"sandbox": "readOnly"}, "$.sandbox"),
            ("thread/read", {"threadId": [1]}, "$.threadId"),
            ("thread/delete", {"threadId": "../outside"}, "no rollout"),
            ("thread/name/set", {"threadId": thread}, "missing field `name`"),
            ("turn/start", {"threadId": thread, "input": "Hi"}, "$.input"),
            ("account/login/start", {"type": "apiKey"}, "missing field `apiKey`"),
        ]:
            assert cause in client.request(method, **params)["error"]["message"]
        assert client.turn(thread)["status"] == "completed"
    assert outside.exists()
