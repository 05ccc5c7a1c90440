"""The check of `turn/steer`, which follows an accepted steer to the model."""

from typing import Any

import anyio

from harness_protocol import events
from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging, still_busy
from harness_protocol.conformance._effects import LINGER_SECONDS
from harness_protocol.conformance._interrupts import waiting_turns
from harness_protocol.conformance._relay import NEEDS_RELAY
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Replies, Run, code_word
from harness_protocol.stdio import messages as wire

_RETRY_SECONDS = 0.1
_PATIENCE_SECONDS = 3.0


async def steering(bench: Bench) -> None:
    """It accepted a steer during a turn and not after it, and the model saw the steer."""
    bench.claiming("steering")
    async with bench.start() as harness:
        shown = stirred = False
        if bench.scenarios.busy:
            shown, stirred = await _steer_busy_turn(bench, harness)
        with judging("steer-seen"):
            await _follow_steers(bench, harness, shown=shown, stirred=stirred)


async def _steer_busy_turn(
    bench: Bench, harness: Subject, *, patiently: bool = False
) -> tuple[bool, bool]:
    """Whether the steer left a trace, and whether the turn stirred in some other way.

    It stirs if it ends by itself, or speaks after it was seen to be quiet. None of this need
    happen, since the turn is soon interrupted.
    """
    run, accepted = await harness.busy(), False
    word, told = code_word()
    before = len(run.emitted(events.Event))
    if patiently:
        await run.wait_for(lambda: False, seconds=_PATIENCE_SECONDS)
    was_quiet = patiently and len(run.emitted(events.Event)) == before
    # A native turn may take a while to begin.
    with anyio.move_on_after(bench.scenarios.timeout_seconds):
        while not (accepted := await _steer(harness, run, told[0].text)):
            await anyio.sleep(_RETRY_SECONDS)
            still_busy(run)
    expect(accepted, "it refused to steer a busy turn")
    seconds = _PATIENCE_SECONDS if patiently else LINGER_SECONDS
    await run.wait_for(lambda: _mentions(run, word), seconds=seconds)
    stirred = run.ended.is_set() or (was_quiet and len(run.emitted(events.Event)) > before)
    await run.interrupt()
    late = await _steer(harness, run, "Also, be brief.")
    expect(not late, "it accepted a steer for a turn that had ended", "steer-too-late")
    return bench.model.heard(word) or await _shows(bench, harness, run, word), stirred


async def _follow_steers(bench: Bench, harness: Subject, *, shown: bool, stirred: bool) -> None:
    """Steer turns that wait for the host, and let them complete, so the model must see it.

    The model's requests settle the matter. Without them, a trace of any one steer is enough, since
    a stand-in for a model may heed steers in only some of its scenarios.
    """
    recall, lost = bench.scenarios.recall, None
    turns = waiting_turns(bench)
    if recall:
        first_request = "session/history" if bench.contract.history == "host" else "session/bind"
        turns.append((first_request, recall, {}))
    for method, prompt, fields in turns:
        bench.model.forget()
        word, told = code_word()
        run = harness.act(prompt, replies=Replies(approves=True, holds=method), **fields)
        if not (acceptance := await _steer_held_turn(bench, harness, run, told[0].text)):
            continue
        if bench.model.is_readable:
            what = "it accepted a steer, and completed the turn without sending that to the model"
            expect(bench.model.heard(word), what, line=acceptance)
            return
        if shown or await _shows(bench, harness, run, word, **fields):
            return
        lost = acceptance
    if lost and recall and bench.scenarios.busy and not (shown or stirred):
        # Before it is blamed: its busy turn may be slow to look for steers, or not repeat them.
        shown, stirred = await _steer_busy_turn(bench, harness, patiently=True)
    if shown:
        return
    what = "it accepted a steer that gave a code word, but no answer then knew that word"
    expect(stirred or not (lost and recall), what, line=lost)
    remedy = f"give a `recall` prompt that heeds steers, and a `tool` prompt, or {NEEDS_RELAY}"
    raise NotTested("nothing showed whether the model sees a steer", remedy)


async def _steer_held_turn(bench: Bench, harness: Subject, run: Run, text: str) -> str | None:
    """The message that accepted the steer, if the turn then completed."""
    acceptance = None
    if await run.is_held():
        # A harness may put off its answer until the turn goes on.
        with anyio.move_on_after(min(_PATIENCE_SECONDS, harness.request_timeout / 2)):
            if await _steer(harness, run, text):
                acceptance = bench.findings.last_line
                if bench.scenarios.recall:
                    await _steer(harness, run, bench.scenarios.recall)
    run.release()
    return acceptance if (await run.result()).status == "completed" else None


async def _shows(bench: Bench, harness: Subject, run: Run, word: str, **fields: Any) -> bool:
    """Whether the word is in the turn's events, or is recalled from its thread."""
    if _mentions(run, word):
        return True
    if not bench.scenarios.recall or bench.contract.history == "host":
        return False
    await (later := harness.begin(bench.scenarios.recall, **follow_up(run), **fields)).result()
    return word in later.answer


def _mentions(run: Run, word: str) -> bool:
    streamed = "".join(delta.text for delta in run.emitted(events.TextDelta))
    return word in streamed or word in repr(run.emitted(events.Event))


async def _steer(harness: Subject, run: Run, text: str) -> bool:
    params = wire.SteerParams(run.attempt.id, text)
    return (await harness.request("turn/steer", params, wire.SteerResult)).accepted


CHECKS = (steering,)
