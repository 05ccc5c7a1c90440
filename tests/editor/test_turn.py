"""One whole conversation on real Codex. It needs no schema, so `make test` runs it."""

import programs
from editor.support import editor
from harness_host.testing import say, shell


def test_a_conversation_on_codex_is_approved_listed_and_loaded_by_another_process(model, workspace):
    config = model.config("codex", programs.codex())
    model.script(shell("echo hi > made.txt", approval="to write"), say("Made it."), say("Yes."))
    with editor(config, checks=False) as first:
        first.permits = "allow_once"
        session = first.new()
        assert first.prompt(session, "Make a file") == "end_turn"
    assert (first.said(), (workspace / "made.txt").read_text()) == ("Made it.", "hi\n")
    assert first.process.returncode == 0
    with editor(config, checks=False) as second:
        (listed,) = second.request("session/list", cwd=str(workspace))["sessions"]
        assert (listed["sessionId"], listed["title"]) == (session, "Make a file")
        second.reopen(session)
        assert (second.said(kind="user_message_chunk"), second.said()) == (
            "Make a file",
            "Made it.",
        )
        assert second.prompt(session, "Did you?") == "end_turn"
    assert {"Make a file", "Made it.", "Did you?"} <= set(model.requests[-1].texts)
