"""Events as updates. Each is checked against the official schema."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from editor.screen import PLAIN, calls, checked, diffs, picture, words
from harness_host._acp._blocks import MEDIA_BYTES
from harness_host._acp._calls import FINAL_CHARACTERS
from harness_host._acp._updates import WITHDRAWN, Updates
from harness_protocol import FileChange, Media, PlanStep, TurnResult
from harness_protocol import _acp as acp
from harness_protocol.events import (
    ApprovalDecided,
    ApprovalRequested,
    Compaction,
    Message,
    MessageDiscarded,
    Native,
    Notice,
    PlanUpdated,
    ReasoningDelta,
    TextDelta,
    ToolFinished,
    ToolOutput,
    ToolStarted,
    TurnEnded,
    TurnStarted,
    Usage,
)

pytestmark = pytest.mark.natives

RICH = acp.ClientCapabilities(session={"notices": {}, "compaction": {}}, plan={})
END = TurnEnded(TurnResult(status="interrupted"))
COMMAND = ToolStarted("c", "exec", {"command": "ls"}, "ls")


def feed(live, *events):
    return [update for event in events for update in live.feed(event)]


def shown(*events, client=PLAIN, turn="t"):
    return checked(feed(Updates("/w", client), TurnStarted(turn), *events))


def texts(*events):
    return [item["text"] for item in picture(shown(*events))]


def asked(*before, **approval):
    """The updates up to an approval, and the call in its request."""
    live, event = Updates("/w", PLAIN), ApprovalRequested(id="a", **approval)
    *updates, call = checked(feed(live, *before, event), [live.tool_call(event)])
    return updates, call


def test_a_message_is_shown_once_however_much_of_it_was_streamed():
    for deltas in ([], ["Hel"], ["Hel", "", "lo"]):
        assert texts(*(TextDelta("m", d) for d in deltas), Message("m", "Hello")) == ["Hello"]
    assert texts(TextDelta("m", "Hi\n"), Message("m", "Hi")) == ["Hi\n"]


def test_text_that_is_taken_back_or_replaced_is_marked():
    retried = texts(TextDelta("1", "Wro"), MessageDiscarded("1"), Message("2", "Right"))
    assert retried == [f"Wro{WITHDRAWN}\n\n", "Right"]
    assert texts(TextDelta("1", "Wro"), Message("1", "Right")) == retried
    assert shown(MessageDiscarded("never shown")) == []


def test_messages_in_a_row_are_paragraphs_for_a_client_that_joins_chunks():
    updates = shown(
        Message("1", "A"), Notice("slow"), Message("2", "B"), COMMAND, Message("3", "C")
    )
    chunks = [each["content"]["text"] for each in updates if "messageId" in each]
    assert "".join(chunks) == "A\n\n**Warning:** slow\n\nBC"


def test_thoughts_are_apart_and_usage_and_native_events_give_nothing():
    events = ReasoningDelta("m", "a"), ReasoningDelta("m", "b"), Usage(1, 2), Native("x")
    assert picture(shown(*events, TextDelta("m", "c"))) == [
        {"sessionUpdate": "agent_thought_chunk", "text": "ab"},
        {"sessionUpdate": "agent_message_chunk", "text": "c"},
    ]


def test_a_plan_has_steps_or_text_as_the_client_can_show_them():
    plans = PlanUpdated((PlanStep("a"),)), PlanUpdated(text="# One"), PlanUpdated(text="# Two")
    steps, cleared, _, text, removed = shown(*plans, PlanUpdated(), client=RICH)
    assert steps["entries"] == [{"content": "a", "status": "pending", "priority": "medium"}]
    assert (cleared["entries"], text["plan"]["content"]) == ([], "# Two")
    assert (removed["sessionUpdate"], removed["planId"]) == ("plan_removed", text["plan"]["planId"])
    (call,) = calls(shown(*plans))
    assert (call["title"], words(call)) == ("Plan", ["# Two"])


def test_notices_and_compaction_follow_the_clients_capabilities():
    events = Notice("again\nin 2 s", "retry"), Compaction("started"), Compaction("finished", "Sum")
    told, *compactions = shown(*events, Compaction("started"), END, client=RICH)
    assert (told["severity"], told["title"], told["description"]) == ("info", "again", "in 2 s")
    statuses = [each["status"] for each in compactions]
    assert statuses == ["in_progress", "completed", "in_progress", "cancelled"]
    assert len({each["compactionId"] for each in compactions}) == 2
    message, call = picture(shown(*events))
    assert message["text"] == "**Info:** again\nin 2 s\n\n"
    assert (call["status"], words(call)) == ("completed", ["Sum"])


@pytest.mark.parametrize(
    ("started", "kind", "title", "paths"),
    [
        (COMMAND, "execute", "ls", []),
        (ToolStarted("c", "read", paths=("a/../b",)), "read", "Read b", ["/w/b"]),
        (ToolStarted("c", "read", paths=("/work/b",)), "read", "Read /work/b", ["/work/b"]),
        (ToolStarted("c", "read", title="*.py", kind="search"), "search", "Search: *.py", []),
        (ToolStarted("c", "web_search", title="tea"), "fetch", "Look up: tea", []),
        (ToolStarted("c", "read", native=False), "other", "read", []),
        (ToolStarted("c", "exec", {}, "ls", subagent="x"), "execute", "Subagent 1: ls", []),
        (
            ToolStarted("c", "p", changes=(FileChange("a", "x", None),)),
            "delete",
            "Delete a",
            ["/w/a"],
        ),
        (
            ToolStarted("c", "p", changes=(FileChange("a", "", "", "b"),)),
            "move",
            "Move a",
            ["/w/b"],
        ),
    ],
)
def test_a_call_has_a_fitting_kind_title_and_locations(started, kind, title, paths):
    (call,) = shown(started)
    assert (call["kind"], call["title"], call["rawInput"]) == (kind, title, started.arguments)
    assert [place["path"] for place in call.get("locations", ())] == paths


def test_a_calls_end_tells_its_output_exit_code_and_media():
    media = Media(b"1", "image/png"), Media(b"2", "audio/wav"), Media(b"3", "text/csv", "a b.csv")
    (call,) = calls(shown(COMMAND, ToolFinished("c", "failed", "\x1b[31m```\x1b[0m\n", 3, media)))
    assert (call["status"], call["rawOutput"]["exitCode"]) == ("failed", 3)
    assert words(call) == ["````\n```\n````", "Exit code 3"]
    image, sound, file = (each["content"] for each in call["content"][2:])
    assert (image["type"], image["data"], sound["type"]) == ("image", "MQ==", "audio")
    assert file["resource"] == {
        "uri": "attachment:a%20b.csv",
        "blob": "Mw==",
        "mimeType": "text/csv",
    }


def test_media_that_would_make_a_client_hang_up_is_only_named():
    big, small = Media(bytes(MEDIA_BYTES), "image/png", "big.png"), Media(b"1", "image/png")
    (call,) = calls(shown(COMMAND, ToolFinished("c", "completed", media=(small, big, small))))
    assert [each["content"]["type"] for each in call["content"]] == ["image", "text", "image"]
    assert words(call) == ["[`big.png` is too large to show: 16,777,216 bytes]"]


@pytest.mark.parametrize(("status", "told"), [("denied", "did not run"), ("unknown", "unknown")])
def test_a_status_that_acp_lacks_is_a_failure_that_explains_itself(status, told):
    (call,) = calls(shown(COMMAND, ToolOutput("c", "so far"), ToolFinished("c", status)))
    assert (call["status"], call["rawOutput"]) == ("failed", {"status": status})
    assert told in words(call)[0]
    assert words(call)[1] == "```\nso far\n```"


def test_running_output_is_live_at_first_and_never_quadratic():
    lines = [f"line {n}\n" for n in range(30_000)]
    live = Updates("/w", PLAIN)
    updates = feed(live, COMMAND, *(ToolOutput("c", line) for line in lines))
    assert words(updates[2].to_dict()) == ["```\nline 0\nline 1\n```"]
    assert len(json.dumps([each.to_dict() for each in updates])) < 6 * len("".join(lines))
    (latest,) = checked(live.flush())
    assert words(latest)[0].endswith("line 29999\n```")
    assert live.flush() == []
    (end,) = checked(live.feed(ToolFinished("c", output="".join(lines))))
    (text,) = words(end)
    assert len(text) < FINAL_CHARACTERS + 100
    assert all(part in text for part in ("line 0\n", "characters are left out", "line 29999"))


def test_a_runtimes_ids_may_recur_in_a_turn_and_in_a_session():
    twice = (COMMAND, ToolFinished("c")) * 2
    assert len(calls(shown(*twice, turn="1") + shown(*twice, turn="2"))) == 4


def test_a_request_shows_all_that_would_run_and_nothing_hides_in_it():
    command = f"echo {'x' * 100_000}\n```\nrm -r a\r\x1b[2K\u202e"
    arguments = {"command": command, "cwd": "/etc"}
    (begun, waiting), call = asked(
        COMMAND, tool="exec", command=command, arguments=arguments, reason="Safe", item_id="c"
    )
    assert call["toolCallId"] == begun["toolCallId"] == waiting["toolCallId"]
    whole = f"echo {'x' * 100_000}\n```\nrm -r a\\r\\x1b[2K\\u202e"
    assert (call["title"], call["rawInput"], waiting["status"]) == (whole, arguments, "pending")
    assert words(call) == [
        f"````sh\n{whole}\n````",
        '```json\n{\n  "cwd": "/etc"\n}\n```',
        "```\nReason: Safe\n```",
    ]


def test_a_request_shows_the_arguments_as_a_hook_left_them_and_any_diff():
    started = ToolStarted("c", "pay", {"sum": 1}, native=False)
    _, call = asked(started, tool="pay", arguments={"sum": 2}, item_id="c")
    assert (call["rawInput"], words(call)) == ({"sum": 2}, ['```json\n{\n  "sum": 2\n}\n```'])
    _, call = asked(tool="apply_patch", diff="-a\n+b\n")
    assert (words(call), diffs(call)) == (["```diff\n-a\n+b\n```"], [])


@pytest.mark.parametrize(("approved", "status"), [(True, "completed"), (False, "failed")])
def test_consent_that_names_no_call_is_a_call_of_its_own(approved, status):
    request = ApprovalRequested(id="a", tool="request_permissions", arguments={"network": True})
    running, consent = calls(shown(COMMAND, request, ApprovalDecided("a", approved)))
    assert (running["status"], consent["status"]) == ("in_progress", status)


def test_a_call_that_is_asked_about_before_it_starts_is_shown_once():
    request = ApprovalRequested(id="a", tool="exec", command="ls", item_id="c")
    updates = shown(request, COMMAND, ApprovalDecided("a", True), ToolFinished("c"))
    assert [u["status"] for u in updates] == ["pending", "pending", "in_progress", "completed"]
    assert len(calls(updates)) == 1


ANY_EVENT = st.sampled_from(
    [
        COMMAND,
        ToolOutput("c", "x"),
        ToolFinished("c"),
        ApprovalRequested(id="a", tool="exec", item_id="c"),
        ApprovalRequested(id="b", tool="exec"),
        ApprovalDecided("a", False),
        ApprovalDecided("b", True),
        Compaction("started"),
        Compaction("finished"),
        PlanUpdated(text="p"),
        PlanUpdated(),
        TextDelta("c", "x"),
        Message("c", "y"),
        MessageDiscarded("c"),
    ]
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(ANY_EVENT, max_size=12))
def test_in_any_order_each_call_is_announced_first_and_none_is_left_running(events):
    updates = [each.to_dict() for each in feed(Updates("/w", PLAIN), *events, END)]
    assert {call["status"] for call in calls(updates)} <= {"completed", "failed"}
