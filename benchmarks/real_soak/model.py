"""The model's part: it plays each act's script, and notes what it was really sent."""

import time

from benchmarks.real_soak import marks
from benchmarks.real_soak.ledger import Ledger, Request, Story
from benchmarks.real_soak.plan import APPROVALS, SIGNALS, STOPS, Act
from benchmarks.real_soak.words import Word, answer_to, word, words_in
from harness_host.testing import ModelRequest, ScriptedModel, call, comment, fail, say, shell
from harness_protocol.script import Step


class SoakModel(ScriptedModel):
    """A scripted model that enters each request in the ledger, under the act that it serves."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(default=self._reply)
        self._ledger = ledger

    def _reply(self, request: ModelRequest) -> list[Step]:
        # Whole requests would fill the memory, and the ledger needs only their marked words.
        self.requests.clear()
        self.side_requests.clear()
        words = [found for message in request.messages for found in words_in(message.text)]
        if (story := self._served(request, words)) is None:
            self._ledger.mishaps.append(
                f"no act asked the model {request.prompt[-200:]!r}, after {[*map(str, words[-4:])]}"
            )
            return [fail(400)]
        steps, reply = _script(story.act, request, words)
        story.requests.append(Request(time.time(), words, reply))
        return steps

    def _served(self, request: ModelRequest, words: list[Word]) -> Story | None:
        """The turn whose prompt is the last, or the compaction of the session that is quoted."""
        if not words:
            return None
        prompt = request.prompt.rstrip()
        if "summar" in prompt.lower() and not words_in(prompt.rpartition(" ")[2]):
            begun = [story for story in self._ledger.sessions[words[-1].session] if story.began]
            return next((story for story in begun[::-1] if story.act.kind == "compact"), None)
        prompts = [found for found in words if found.part == "prompt"]
        return self._ledger.stories[prompts[-1].act] if prompts else None


def _script(act: Act, request: ModelRequest, words: list[Word]) -> tuple[list[Step], Word | None]:
    """The next reply of the act, and the marked word that it ends with."""
    if act.kind == "compact":
        return [say(f"<summary>{word(act, 'summary')}</summary>")], word(act, "summary")
    # A turn that is to be disturbed has to last a while.
    pace = 0.05 if act.kind in STOPS | SIGNALS else 0
    if act.tool and not _has_called(act, request):
        return [comment("Let me see about that. " * 4, pace=pace), _tool_call(act)], None
    if act.kind == "steer" and word(act, "steer") not in words:
        return [say("Is there anything else?")], None
    return [say(answer_to(act), pace=pace)], word(act, "answer")


def _has_called(act: Act, request: ModelRequest) -> bool:
    for role, text in reversed(request.messages):
        if role == "call":
            return True
        if word(act, "prompt") in words_in(text):
            break
    return False


def _tool_call(act: Act) -> Step:
    needs_approval = act.kind in APPROVALS
    if act.tool == "host":
        return call("guarded_mark" if needs_approval else "mark", act=act.id)
    command = marks.command(act.id, marks.ticks(act))
    return shell(command, approval="It leaves a mark" if needs_approval else None)
