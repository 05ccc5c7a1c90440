"""The fake speaks the protocol that each real release declares."""

import json
import subprocess
from functools import cache

import jsonschema

from doubles.fake_command import served_methods
from doubles.support import TOOL, Client, text
from harness_codex import testing as t

RESPONSES = {
    "initialize": "v1/InitializeResponse",
    "account/read": "v2/GetAccountResponse",
    "account/login/start": "v2/LoginAccountResponse",
    "command/exec": "v2/CommandExecResponse",
    "hooks/list": "v2/HooksListResponse",
    "model/list": "v2/ModelListResponse",
    "thread/start": "v2/ThreadStartResponse",
    "thread/resume": "v2/ThreadResumeResponse",
    "thread/fork": "v2/ThreadForkResponse",
    "thread/read": "v2/ThreadReadResponse",
    "thread/turns/list": "v2/ThreadTurnsListResponse",
    "thread/unsubscribe": "v2/ThreadUnsubscribeResponse",
    "thread/inject_items": "v2/ThreadInjectItemsResponse",
    "thread/backgroundTerminals/clean": "v2/ThreadBackgroundTerminalsCleanResponse",
    "thread/compact/start": "v2/ThreadCompactStartResponse",
    "account/login/cancel": "v2/CancelLoginAccountResponse",
    "account/logout": "v2/LogoutAccountResponse",
    "account/rateLimits/read": "v2/GetAccountRateLimitsResponse",
    "config/read": "v2/ConfigReadResponse",
    "configRequirements/read": "v2/ConfigRequirementsReadResponse",
    "mcpServerStatus/list": "v2/ListMcpServerStatusResponse",
    "permissionProfile/list": "v2/PermissionProfileListResponse",
    "skills/list": "v2/SkillsListResponse",
    "skills/extraRoots/set": "v2/SkillsExtraRootsSetResponse",
    "thread/list": "v2/ThreadListResponse",
    "thread/loaded/list": "v2/ThreadLoadedListResponse",
    "thread/items/list": "v2/ThreadItemsListResponse",
    "thread/name/set": "v2/ThreadSetNameResponse",
    "thread/archive": "v2/ThreadArchiveResponse",
    "thread/unarchive": "v2/ThreadUnarchiveResponse",
    "thread/delete": "v2/ThreadDeleteResponse",
    "thread/goal/set": "v2/ThreadGoalSetResponse",
    "thread/goal/get": "v2/ThreadGoalGetResponse",
    "thread/goal/clear": "v2/ThreadGoalClearResponse",
    "thread/backgroundTerminals/list": "v2/ThreadBackgroundTerminalsListResponse",
    "turn/start": "v2/TurnStartResponse",
    "turn/interrupt": "v2/TurnInterruptResponse",
    "turn/steer": "v2/TurnSteerResponse",
}
HOOK = 'hooks.PreToolUse=[{hooks=[{type="command",command="true"}]}]'
BUSY_TURN = [
    t.think("hm"),
    t.plan("one", "two", "three", done=1),
    t.comment("looking"),
    t.shell("ls", approval="to see", output="a\n"),
    t.shell("false", exit_code=1),
    t.patch("a.txt", "a\n"),
    t.together(t.call("lookup", a=1), t.call("lookup", a=2)),
    t.question("Which?", "A", "B"),
    t.elicit("Your name?", name={"type": "string"}),
    t.mcp_call("docs", "search", result="found", query="q"),
    t.web_search("news"),
    t.compaction(),
    t.reroute("gpt-5.2"),
    *map(t.fault, ["retry", "subagent", "late-item", "duplicates"]),
    t.say("done"),
]
SHORT_TURNS = [
    t.fail(401),
    t.fail(429),
    t.fail(429, in_stream=True),
    t.fail(429, "insufficient_quota"),
    t.fail(400, "context_length_exceeded"),
    t.fail(500),
    t.fail(503, "server_is_overloaded"),
    t.cut(),
    t.empty(),
    t.fault("self-interrupt"),
]


def log_in_and_out(client):
    client.request("account/read")
    client.request("account/rateLimits/read")
    for kind in ("chatgpt", "chatgptDeviceCode"):
        login = client.request("account/login/start", type=kind)["result"]
        client.request("account/login/cancel", loginId=login["loginId"])
    client.request("account/logout")
    client.request("account/login/start", type="chatgptAuthTokens", accessToken="made-up")
    client.request("account/login/start", type="apiKey", apiKey="made-up")
    client.request("account/read")


def tidy_up(client, thread):
    for area in ("config", "configRequirements"):
        client.request(f"{area}/read")
    for area in ("mcpServerStatus", "permissionProfile", "skills", "thread/loaded", "thread"):
        client.request(f"{area}/list")
    client.request("skills/extraRoots/set", extraRoots=[])
    client.request("thread/name/set", threadId=thread, name="Named")
    heard = len(client.heard)
    if "result" in client.request("thread/goal/set", threadId=thread, objective="Win"):
        client.until(lambda message: message.get("method") == "turn/completed", heard)
    for action in ("goal/get", "goal/clear", "items/list", "backgroundTerminals/list"):
        client.request(f"thread/{action}", threadId=thread)
    for action in ("archive", "unarchive", "delete", "read"):
        client.request(f"thread/{action}", threadId=thread)


def converse(client):
    log_in_and_out(client)
    client.request("model/list")
    client.request("command/exec", command=["true"])
    client.request("hooks/list")
    thread = client.thread(dynamicTools=[TOOL])
    note = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]}
    client.request("thread/inject_items", threadId=thread, items=[note])
    for _ in range(1 + len(SHORT_TURNS)):
        client.turn(thread)
    turn = client.start(thread)
    client.request("turn/steer", threadId=thread, expectedTurnId=turn, input=text("more"))
    client.request("turn/interrupt", threadId=thread, turnId=turn)
    client.ended(turn)
    heard = len(client.heard)
    client.request("thread/compact/start", threadId=thread)
    client.until(lambda message: message.get("method") == "turn/completed", heard)
    client.request("thread/backgroundTerminals/clean", threadId=thread)
    client.request("thread/read", threadId=thread, includeTurns=True)
    client.request("thread/turns/list", threadId=thread)
    client.request("thread/fork", threadId=thread, lastTurnId=turn)
    client.request("thread/unsubscribe", threadId=thread)
    client.request("thread/resume", threadId=thread)
    client.request("thread/resume", threadId="missing")
    tidy_up(client, thread)


def test_every_message_fits_the_schema_of_the_real_program(codex_command, tmp_path):
    generate = ["generate-json-schema", "--experimental", "--out", tmp_path]
    subprocess.run([*codex_command, *generate], check=True)
    version = subprocess.check_output([codex_command[0], "--version"], text=True).split()[-1]

    @cache
    def validator(name, method=None):
        schema = json.loads((tmp_path / f"{name}.json").read_bytes())
        if method:
            kinds = schema.pop("oneOf")
            (kind,) = (k for k in kinds if k["properties"]["method"]["enum"] == [method])
            schema |= kind
        return jsonschema.Draft7Validator(schema)

    steps = [*BUSY_TURN, *SHORT_TURNS, t.fault("usage-limit-retry")]
    with (
        t.FakeCodex(*steps, version=version) as fake,
        Client([*fake.command, "-c", "thread_unload_delay_secs=0", "-c", HOOK]) as client,
    ):
        converse(client)
        assert served_methods(client) <= RESPONSES.keys()

    answered = set()
    for message in client.heard:
        if "method" in message:
            kind = "ServerRequest" if "id" in message else "ServerNotification"
            validator(kind, message["method"]).validate(message)
        elif "error" in message:
            validator("JSONRPCError").validate(message)
        else:
            answered.add(method := client.asked[message["id"]])
            validator(RESPONSES[method]).validate(message["result"])
    assert answered == {m for m, name in RESPONSES.items() if (tmp_path / f"{name}.json").exists()}
    assert len({answer.method for answer in fake.answers}) == 5
