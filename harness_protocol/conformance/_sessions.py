"""The checks of threads and history. A check's docstring is printed when it passes."""

import uuid
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from harness_protocol._data.attempt import Binding, Branch
from harness_protocol._data.content import Entry
from harness_protocol.conformance._bench import Bench, Subject, follow_up, judging
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Run, code_word
from harness_protocol.stdio import messages as wire
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, RpcError


async def resume(bench: Bench) -> None:
    """A new process kept to the thread that a session's first turn had bound."""
    first = await _bound_turn(bench)
    async with bench.start() as harness:
        second = await harness.turn(**follow_up(first))
    if "session/history" in second.asked:
        raise NotTested(
            "the new process rebuilt the thread, so it resumed nothing",
            "keep threads in `stateDir`",
        )
    same = _thread(second) == _thread(first)
    expect(same, "it bound a new thread without session/history, so the past was lost")


async def lost_thread(bench: Bench) -> None:
    """Given a thread that does not exist, it asked for session/history and bound another."""
    first = await _bound_turn(bench)
    async with bench.start() as harness:
        run = await harness.turn(binding=_lost(first))
    expect("session/history" in run.asked, "it did not ask for session/history")
    expect("session/bind" in run.asked, "it did not bind the rebuilt thread")


async def recall(bench: Bench) -> None:
    """It repeated a word from earlier in the conversation, however that had reached it."""
    bench.prompt("recall")
    if bench.contract.history == "host":
        await _recall_from_host(bench)
        return
    word, told = code_word()
    with judging("thread-remembers"):
        async with bench.start() as harness:
            first = await harness.begin(told[0].text).completed()
            second = await harness.turn(past=told, **follow_up(first))
        latest = await _recall_afresh(bench, word, "its own thread", past=told, **follow_up(second))
    with judging("missed-added"):
        for where, fields in (("a resumed thread", follow_up(latest)), ("a new thread", {})):
            word, told = _long_conversation()
            source = f"`missed` on {where}"
            await _recall_afresh(bench, word, source, past=told, missed=told, **fields)
    word, told = _long_conversation()
    await _recall_afresh(bench, word, "session/history", past=told, binding=_lost(first))
    if bench.scenarios.busy:
        with judging("thread-outlives-interrupt"), suppress(NotTested):
            await _recall_after_interrupt(bench)


async def stale_thread(bench: Bench) -> None:
    """A process that had a thread loaded knew of the turn that another process then added."""
    _keeping_threads(bench).prompt("recall")
    (_, told), (word, later) = code_word(), code_word()
    async with bench.start() as harness:
        first = await harness.begin(told[0].text).completed()
        async with bench.start() as other:
            second = other.begin(later[0].text, past=told, **follow_up(first))
            if (error := (await second.result()).error) and error.kind == "busy":
                why = "a second process found the thread busy"
                raise NotTested(why, "let go of a thread when its turn ends")
            await second.completed()
        source = "a turn that another process ran"
        await _recall(bench, harness, word, source, past=told + later, **follow_up(second))


async def isolation(bench: Bench) -> None:
    """A word from one turn was unknown to other sessions, to one-off turns and to a new thread."""
    prompt = bench.prompt("recall")
    async with bench.start() as harness:
        word, told = code_word()
        first = await harness.begin(told[0].text).completed()
        unrelated, aside = code_word()
        await harness.begin(aside[0].text, session=None).completed()
        workspace = first.attempt.workspace
        for session in (None, f"{first.attempt.session}-2"):
            run = harness.begin(prompt, session=session, workspace=workspace)
            await run.result()
            run.expect_not_said(word, "a turn knew a word from another session")
            run.expect_not_said(unrelated, "a turn knew a word from a one-off turn")
        run = harness.begin(prompt, session=first.attempt.session, workspace=workspace)
        await run.result()
    what = "a turn with no `binding` and no history knew a word from an earlier turn"
    run.expect_not_said(word, what, "unbound-is-new")


async def branch(bench: Bench) -> None:
    """A fork knew its parent's first turn and not its second, and had a thread of its own."""
    prompt = bench.claiming("branch").prompt("recall")
    (kept, told), (undone, later) = code_word(), code_word()
    async with bench.start() as harness:
        first = await harness.begin(told[0].text).completed()
        second = await harness.begin(later[0].text, past=told, **follow_up(first)).completed()
        if first.binding is None:
            raise NotTested("it gave no binding to branch from", "send session/bind")
        point = Branch(first.attempt.session or "", first.binding)
        fork = await harness.begin(
            prompt, workspace=first.attempt.workspace, branch=point, past=told, missed=told
        ).completed()
    fork.expect_not_said(undone, "the fork knew of a turn that came after its `branch`")
    fork.expect_said(kept, "the answer does not repeat the word from before the `branch`")
    expect(_thread(fork) not in (None, _thread(second)), "the fork bound no thread of its own")


async def reset(bench: Bench) -> None:
    """After session/reset, the session's thread was gone and another session's was not."""
    word, told = code_word()
    async with bench.start() as harness:
        other = await harness.turn()
        before = await harness.begin(
            told[0].text if bench.scenarios.recall else bench.scenarios.prompt
        ).completed()
        params = wire.ResetParams(before.attempt.session or "", before.binding)
        try:
            await harness.request("session/reset", params, wire.Empty)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND and before.binding is None:
                why = "it keeps no thread, and leaves out session/reset"
                raise NotTested(why, "answer that request") from None
            raise
        if before.binding is None or bench.contract.history == "host":
            await harness.turn(**follow_up(before) | {"binding": None})
            return
        with judging("reset-forgets"):
            await _expect_forgotten(bench, harness, before, word)
        spared = await harness.turn(**follow_up(other))
        if "session/history" in spared.asked:  # Some harnesses rebuild a thread in every turn.
            again = await harness.turn(**follow_up(spared))
            what = "the reset of one session lost the thread of another"
            line = spared.line("session/history")
            expect("session/history" in again.asked, what, "reset-spares-others", line)


async def _expect_forgotten(bench: Bench, harness: Subject, before: Run, word: str) -> None:
    """Offer the old binding, as no host would, since only that shows whether the thread is gone."""
    stale = harness.begin(bench.scenarios.recall or bench.scenarios.prompt, **follow_up(before))
    if (await stale.result()).status == "completed":
        stale.expect_not_said(word, "the thread still knew a word from before the reset")
        noticed = {"session/history", "session/bind"} & set(stale.asked)
        expect(noticed, "it resumed the thread that was reset", line=stale.line())
    after = await harness.turn(**follow_up(before) | {"binding": None})
    fresh = _thread(after) not in (None, _thread(before))
    expect(fresh, "the next turn did not bind a new thread", line=after.line("session/bind"))


def _keeping_threads(bench: Bench) -> Bench:
    if bench.contract.history != "harness":
        raise NotTested("the contract leaves `history` to the host", 'set it to "harness"')
    return bench


async def _bound_turn(bench: Bench) -> Run:
    async with _keeping_threads(bench).start() as harness:
        run = await harness.turn()
    expect(run.binding, 'with `history` "harness", a first turn must send session/bind')
    return run


async def _recall(bench: Bench, harness: Subject, word: str, source: str, **fields: Any) -> Run:
    run = await harness.begin(bench.prompt("recall"), **fields).completed()
    run.expect_said(word, f"the answer does not repeat the word from {source}")
    return run


async def _recall_afresh(bench: Bench, word: str, source: str, **fields: Any) -> Run:
    async with bench.start() as harness:
        return await _recall(bench, harness, word, source, **fields)


async def _recall_from_host(bench: Bench) -> None:
    async with bench.start() as harness:
        word, told = _long_conversation()
        first = await _recall(bench, harness, word, "session/history", past=told)
        word, told = code_word()
        with judging("history-fresh"):
            source = "the session/history of a second turn"
            await _recall(bench, harness, word, source, past=told, **follow_up(first))


async def _recall_after_interrupt(bench: Bench) -> None:
    word, told = code_word()
    async with bench.start() as harness:
        first = await harness.begin(told[0].text).completed()
        stopped = await harness.busy(past=told, **follow_up(first))
        await stopped.interrupt()
        source = "before an interrupted turn"
        await _recall(bench, harness, word, source, past=told, **follow_up(stopped))


def _long_conversation() -> tuple[str, tuple[Entry, ...]]:
    """The latest word of two, which only a harness that keeps the order and the middle can tell."""
    (_, outdated), (word, told) = code_word(), code_word()
    thanks = (Entry("user", "Thank you."), Entry("assistant", "You are welcome.", phase="final"))
    return word, (*outdated, *told, *thanks * 2)


def _thread(run: Run) -> str | None:
    return run.binding.thread if run.binding else None


def _lost(run: Run) -> Binding:
    return replace(run.binding or Binding(""), thread=str(uuid.uuid4()))


CHECKS = (resume, lost_thread, recall, stale_thread, isolation, branch, reset)
