"""Permissions and questions, answered by the editor or by another process."""

import json

import pytest

import programs
from disk import files_with
from editor.support import FORMS, asker_config, chosen, editor, on_host
from harness_host.testing import question, say, shell

pytestmark = pytest.mark.natives

PERMISSION, FORM = "session/request_permission", "elicitation/create"
COUNT = shell("echo x >> count")
COLOURS = [{"label": "red", "description": "Warm"}, {"label": "blue"}]
NAME = {"id": "name", "question": "Your name?"}
PIN = {"id": "pin", "question": "Your PIN?", "isSecret": True}


def runs(workspace):
    return (workspace / "count").read_text().count("x") if (workspace / "count").exists() else 0


async def open_requests(host):
    return await host.requests()


def test_only_the_choice_of_an_allowing_option_runs_a_command(model, workspace):
    model.script(default=[COUNT, say("Done.")])
    denials = [
        {"result": {"outcome": {"outcome": "selected", "optionId": "reject"}}},
        {"result": {"outcome": {"outcome": "selected", "optionId": "made up"}}},
        {"result": {"outcome": {"outcome": "cancelled", "optionId": "allow"}}},
        {"result": True},
        {"error": {"code": -32601, "message": "no such method"}},
    ]
    with editor(model.config("embedded")) as client:
        session = client.new()
        for denial in denials:
            call = client.begin(session, "Count")
            asked = client.next(PERMISSION)
            client.send({"id": asked["id"], **denial}, valid=False)
            assert (call.result(), runs(workspace)) == ({"stopReason": "end_turn"}, 0)
            earlier = client.received[: client.received.index(asked)]
            assert asked["params"]["toolCall"]["toolCallId"] in json.dumps(earlier)
        for count, kind in enumerate(("allow_once", "allow_always"), 1):
            call = client.begin(session, "Count")
            asked = client.next(PERMISSION)
            client.reply(asked, chosen(asked, kind))
            call.result()
            assert runs(workspace) == count
        client.prompt(session, "Count")
        assert runs(workspace) == 3
        client.permits = "reject_once"
        client.prompt(client.new(), "Count")
        assert runs(workspace) == 3


def test_a_cancel_needs_no_reply_to_the_open_permission_and_a_late_yes_runs_nothing(
    model, workspace
):
    model.script(default=[COUNT, say("Done.")])
    with editor(model.config("embedded")) as client:
        session = client.new()
        cancel = {"method": "session/cancel", "params": {"sessionId": session}}
        for is_answered in (False, True):
            call = client.begin(session, "Count")
            asked = client.next(PERMISSION)
            yes = {"id": asked["id"], "result": chosen(asked, "allow_always")}
            client.send(cancel, *([yes] if is_answered else []))
            assert call.result() == {"stopReason": "cancelled"}
            if not is_answered:
                assert client.next("$/cancel_request")["params"] == {"requestId": asked["id"]}
                client.send(yes)
            assert client.updates("tool_call_update")[-1]["status"] == "failed"
        assert (runs(workspace), on_host(open_requests)) == (0, [])


def test_an_answer_from_another_process_withdraws_the_editors_prompt(model, workspace):
    async def approve(host):
        (request,) = await host.requests(session)
        return await host.answer(request.id, True)

    model.script(COUNT, say("Done."))
    with editor(model.config("embedded")) as client:
        call = client.begin(session := client.new(), "Count")
        asked = client.next(PERMISSION)
        assert on_host(approve)
        assert client.next("$/cancel_request")["params"] == {"requestId": asked["id"]}
        client.send({"id": asked["id"], "error": {"code": -32800, "message": "cancelled"}})
        assert (call.result(), runs(workspace)) == ({"stopReason": "end_turn"}, 1)


def got(client):
    return json.loads(client.said().rpartition("got ")[2])


def test_questions_come_as_a_form_and_a_secret_one_goes_to_a_terminal(home):
    questions = [
        NAME,
        {"id": "size", "question": "Size?", "options": [{"label": "20"}, {"label": "1"}]},
        {
            "id": "one",
            "header": "Colour",
            "question": "Which?",
            "options": COLOURS,
            "isOther": True,
        },
        {"id": "any", "question": "Any?", "options": COLOURS, "multiSelect": True, "isOther": True},
    ]
    with editor(asker_config(), capabilities=FORMS) as client:
        call = client.begin(session := client.new(), json.dumps(questions))
        form = client.next(FORM)
        fields = form["params"]["requestedSchema"]["properties"]
        titles = [field["title"] for field in fields.values()]
        assert titles == ["Your name?", "Size?", "Colour", "Other", "Any?", "Other"]
        _, size, one, _, several, _ = fields.values()
        assert [choice["title"] for choice in size["oneOf"]] == ["20", "1"]
        both = [choice["const"] for choice in several["items"]["anyOf"]]
        filled = ("Ada", size["oneOf"][1]["const"], one["oneOf"][0]["const"], "teal", both, "pink")
        client.reply(form, {"action": "accept", "content": dict(zip(fields, filled, strict=True))})
        call.result()
        expected = {"name": ["adA"], "size": ["1"], "one": ["laet"], "any": ["der", "eulb", "knip"]}
        assert got(client) == expected

        call = client.begin(session, json.dumps([NAME]))
        client.reply(client.next(FORM), {"action": "decline", "content": {"question_0": "Ada"}})
        call.result()
        assert got(client) == {"name": []}

        call = client.begin(session, json.dumps([PIN]))
        client.until(lambda: "harness-host requests answer" in client.said())
        id = client.said().rpartition("requests answer ")[2].partition("`")[0]
        assert on_host(lambda host: host.answer(id, "secret-4711"))
        call.result()
        assert got(client) == {"pin": ["1174-terces"]}
    assert [m.get("method") for m in client.received].count(FORM) == 2
    assert "secret-4711" not in json.dumps(client.wire)
    assert files_with("secret-4711", home) == []


def test_the_claude_cli_gets_its_answer_and_its_permission_from_the_editor(model, workspace):
    model.script(question("Which colour?", "red", "blue"), COUNT, say("Done."))
    with editor(model.config("claude-cli", programs.claude()), capabilities=FORMS) as client:
        client.permits = "allow_once"
        call = client.begin(client.new(), "Ask me")
        form = client.next(FORM)
        (name, field), *_ = form["params"]["requestedSchema"]["properties"].items()
        client.reply(form, {"action": "accept", "content": {name: field["oneOf"][1]["const"]}})
        assert (call.result(), runs(workspace)) == ({"stopReason": "end_turn"}, 1)
        assert "echo x" in client.next(PERMISSION)["params"]["toolCall"]["title"]
    assert '"blue"' in model.requests[1].tool_results[-1]


def test_without_forms_a_question_is_shown_and_the_turn_goes_on():
    with editor(asker_config(), capabilities={"elicitation": {"url": {}}}) as client:
        session = client.new()
        client.prompt(session, json.dumps([{"id": "c", "question": "Which?", "options": COLOURS}]))
        assert ("- Which? (red, blue)" in client.said(), got(client)) == (True, {"c": []})
        client.prompt(session, json.dumps([PIN]))
        assert ("Do not type a secret" in client.said(), got(client)) == (True, {"pin": []})
