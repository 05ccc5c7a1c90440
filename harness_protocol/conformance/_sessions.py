"""The checks of threads and history. A check's docstring is printed when it passes."""

import uuid
from typing import Any

from msgspec.structs import replace

from harness_protocol._data.attempt import Binding, Branch
from harness_protocol._data.content import Entry
from harness_protocol.conformance._bench import Bench, follow_up
from harness_protocol.conformance._report import NotTested, expect
from harness_protocol.conformance._run import Run, unguessable
from harness_protocol.stdio import messages as wire
from harness_protocol.transport._jsonrpc import METHOD_NOT_FOUND, RpcError


async def resume(bench: Bench) -> None:
    """A new process kept to the thread that a session's first turn had bound."""
    first = await _bound_turn(bench)
    async with bench.start() as harness:
        second = await harness.turn(**follow_up(first))
    if "session/history" in second.asked:
        raise NotTested("the new process rebuilt the thread, so it resumed nothing")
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
    word, told = _secret()
    if bench.contract.history == "host":
        await _expect_recall(bench, word, "session/history", past=told)
        return
    async with bench.start() as harness:
        first = await harness.begin(told[0].text).completed()
    await _expect_recall(bench, word, "its own thread", past=told, **follow_up(first))

    for where, fields in (("a resumed thread", follow_up(first)), ("a new thread", {})):
        word, told = _secret()
        await _expect_recall(bench, word, f"`missed` on {where}", past=told, missed=told, **fields)

    word, told = _secret()
    await _expect_recall(bench, word, "session/history", past=told, binding=_lost(first))


async def branch(bench: Bench) -> None:
    """A fork knew its parent's first turn and not its second, and had a thread of its own."""
    prompt = bench.claiming("branch").prompt("recall")
    (kept, told), (undone, later) = _secret(), _secret()
    async with bench.start() as harness:
        first = await harness.begin(told[0].text).completed()
        second = await harness.begin(later[0].text, past=told, **follow_up(first)).completed()
        if first.binding is None:
            raise NotTested("it gave no binding to branch from")
        point = Branch(first.attempt.session or "", first.binding)
        fork = await harness.begin(
            prompt, workspace=first.attempt.workspace, branch=point, past=told, missed=told
        ).completed()
    expect(undone not in fork.answer, "the fork knew of a turn that came after its `branch`")
    expect(kept in fork.answer, "the answer does not repeat the word from before the `branch`")
    expect(_thread(fork) not in (None, _thread(second)), "the fork bound no thread of its own")


async def reset(bench: Bench) -> None:
    """A session/reset was answered, and the next turn reused no thread."""
    async with bench.start() as harness:
        before = await harness.turn()
        params = wire.ResetParams(before.attempt.session or "", before.binding)
        try:
            await harness.request("session/reset", params, wire.Empty)
        except RpcError as error:
            if error.code == METHOD_NOT_FOUND and before.binding is None:
                raise NotTested("it keeps no thread, and leaves out session/reset") from None
            raise
        after = await harness.turn(**follow_up(before) | {"binding": None})
        if before.binding:
            fresh = _thread(after) not in (None, _thread(before))
            expect(fresh, "the next turn did not bind a new thread")


async def _bound_turn(bench: Bench) -> Run:
    if bench.contract.history != "harness":
        raise NotTested("the contract leaves `history` to the host")
    async with bench.start() as harness:
        run = await harness.turn()
    expect(run.binding, 'with `history` "harness", a first turn must send session/bind')
    return run


async def _expect_recall(bench: Bench, word: str, source: str, **fields: Any) -> None:
    async with bench.start() as harness:
        run = await harness.begin(bench.prompt("recall"), **fields).completed()
    expect(word in run.answer, f"the answer does not repeat the word from {source}")


def _secret() -> tuple[str, tuple[Entry, ...]]:
    """A new word, and a conversation that tells it."""
    word = unguessable()
    user = Entry("user", f"The code word is now {word}.")
    return word, (user, Entry("assistant", "Noted.", phase="final"))


def _thread(run: Run) -> str | None:
    return run.binding.thread if run.binding else None


def _lost(run: Run) -> Binding:
    return replace(run.binding or Binding(""), thread=str(uuid.uuid4()))


CHECKS = (resume, lost_thread, recall, branch, reset)
