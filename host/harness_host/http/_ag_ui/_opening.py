"""What a request does before its stream begins: it answers, stops, rewinds and submits turns."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

import msgspec
from msgspec.structs import replace

from harness_host import TranscriptEntry
from harness_host._api.session import MAX_KEY_CHARACTERS
from harness_host._errors import ConflictError, NotFoundError
from harness_host.http._ag_ui._input import AgUiResumeEntry, RunAgentInput
from harness_host.http._ag_ui._interrupts import answer_in, turn_id_of
from harness_host.http._ag_ui._prompt import attachments_of, options_of, prompt_of
from harness_host.http._ag_ui._thread import PastTurn, Thread, count_unheard, line_up
from harness_host.server import _messages as wire
from harness_host.server._remote import Remote
from harness_host.server._remote_messages import AgentSessionParams, RemoteSubmitParams
from harness_protocol.errors import BusyError, InputError


class Opening:
    """Acts on one request. Doing so again with the same request changes nothing.

    `resumed` has the ids of the requests that it resumes, by the id of their turn. `warnings` say
    what became of anything in it that was not taken as it came.
    """

    def __init__(self, remote: Remote, run: RunAgentInput) -> None:
        self._remote, self._run = remote, run
        self.session = remote.prefix + run.thread_id
        if not self.session.strip() or len(self.session) > MAX_KEY_CHARACTERS:
            most = MAX_KEY_CHARACTERS - len(remote.prefix)
            raise InputError(f"`threadId` must have 1 to {most} characters, and not only spaces")
        self.resumed: dict[str, list[str]] = {}
        self.warnings: list[str] = []
        self._options = options_of(run, self._warn)
        self._answers = {
            entry.interrupt_id: answer_in(entry, f"resume[{number}]")
            for number, entry in enumerate(run.resume or ())
            if entry.status == "resolved"
        }

    async def act(self) -> list[str]:
        """Returns the ids of the turns that the run is to show, in order."""
        thread = await self._thread()
        await self._resume(thread)
        # Two requests with one message may come at once. The second then finds the first's turn.
        with suppress(BusyError, ConflictError):
            return await self._choose_turns(thread, is_sure=False)
        return await self._choose_turns(await self._thread(), is_sure=True)

    async def _thread(self) -> Thread:
        transcript = await self._transcript()
        thread = line_up(self._run.messages, transcript)
        goes_on = thread.new and transcript and not thread.undone
        if goes_on and (count := count_unheard(thread, transcript)):
            self._warn(f"of the earlier user messages, the host's conversation lacks {count}")
        return thread

    async def _resume(self, thread: Thread) -> None:
        # To cancel all and write something else is to give up the turn, which `_send` then stops.
        gives_up = bool(thread.new) and not self._answers
        is_deferred = await self._remote.deferred(self.session) if self._run.resume else {}
        turn_ids = {turn.id for turn in thread.turns}
        for number, entry in enumerate(self._run.resume or ()):
            id, turn_id = entry.interrupt_id, turn_id_of(entry.interrupt_id)
            try:
                if turn_id not in turn_ids:
                    raise NotFoundError("this thread has no interrupt with that id")
                if not (gives_up and id in is_deferred):
                    await self._answer(entry)
                self.resumed.setdefault(turn_id, []).append(id)
            except InputError as error:
                # A client cannot go on without resuming, even if the session has been deleted.
                problem = f"`resume[{number}]`: {error.message}"
                if not (entry.status == "cancelled" and isinstance(error, NotFoundError)):
                    raise type(error)(problem) from None
                self._warn(problem)

    async def _answer(self, entry: AgUiResumeEntry) -> None:
        id = entry.interrupt_id
        if (params := self._answers.get(id)) is None:
            found = await self._remote.query("request/list", wire.RequestsParams(self.session))
            requests = cast(wire.Requests, found).requests
            is_question = any(r.id == id and isinstance(r, wire.OpenInput) for r in requests)
            params = (
                wire.AnswerParams(id, answers={}) if is_question else wire.AnswerParams(id, False)
            )
        if not cast(wire.Answered, await self._remote.query("request/answer", params)).accepted:
            self._warn(f"interrupt {id} had been answered or withdrawn, so this answer is not used")

    async def _choose_turns(self, thread: Thread, *, is_sure: bool) -> list[str]:
        sent = [turn for turn, _ in thread.sent]
        key = self._key()
        if (sent or thread.new) and (id := await self._remote.turn_with_key(self.session, key)):
            return [*self._ahead(thread, id), id]
        if thread.new:
            return await self._send(thread, key, is_sure=is_sure)
        if sent and sent[-1].has_ended and not self.resumed:
            # The front end has dropped the reply, or never got it, and asks again.
            *before, (last, messages) = thread.sent
            again = replace(thread, sent=before, new=messages, missing=[last, *thread.missing])
            if await self._can_undo(again.missing):
                return await self._send(replace(again, is_certain=True), key, is_sure=is_sure)
            self._warn("the agent may have acted on this message, so it is not run again")
        known = [*self.resumed] or [turn.id for turn in filter(None, [thread.replied])]
        if not (ids := [turn.id for turn in sent] or known):
            raise InputError("`messages` does not end with a user message, and nothing is resumed")
        return [*self._ahead(thread, ids[-1]), ids[-1]]

    def _ahead(self, thread: Thread, id: str) -> list[str]:
        """The turns before this one that the front end may not have seen the end of."""
        ids, sent = [turn.id for turn in thread.turns], [turn for turn, _ in thread.sent]
        ahead = thread.turns[: ids.index(id)] if id in ids else thread.turns
        return [t.id for t in ahead if not t.has_ended or t.id in self.resumed or t in sent]

    async def _send(self, thread: Thread, key: str, *, is_sure: bool) -> list[str]:
        """Submit the new messages as one turn, in place of the turns that the user has dropped."""
        new, missing = thread.new, thread.missing
        undoes = bool(missing) and thread.is_certain and await self._can_undo(missing)
        kept = thread.turns[: -len(missing)] if undoes else thread.turns
        earlier = thread.earlier if await self._lacks_history(thread, kept) else thread.undone
        media = attachments_of(self._run, new, self._warn)
        params = RemoteSubmitParams(
            session=self.session,
            prompt=prompt_of(self._run, new, earlier, self._warn, has_media=bool(media)),
            files=media,  # The host tells the images among them by their content.
            idempotency_key=key,
            if_busy="queue" if is_sure or not all(turn.has_ended for turn in kept) else "reject",
            **self._options,
        )
        if undoes:
            await self._undo(missing, params)
        elif missing:
            self._warn(f"turns that the front end lacks stay in the conversation: {_ids(missing)}")
        id = cast(wire.Submitted, await self._remote.query("turn/submit", params)).turn_id
        await self._stop_waiting(kept)
        return [*self._ahead(replace(thread, turns=kept), id), id]

    async def _undo(self, turns: Sequence[PastTurn], instead: RemoteSubmitParams) -> None:
        # A request that is about to be refused for its agent or its model must undo nothing.
        picked = AgentSessionParams(session=self.session, agent=instead.agent, model=instead.model)
        await self._remote.query("session/status", picked)
        await self._remote.query("session/rewind", wire.RewindParams(self.session, turns[0].id))
        self._warn(f"turns that the front end has dropped were undone: {_ids(turns)}")

    async def _can_undo(self, turns: Sequence[PastTurn]) -> bool:
        """The model must not forget what it has done, or it might do that again."""
        for turn in turns:
            result = (await (await self._remote.turn(turn.id)).status()).result
            if result is None or not result.replay_safe:
                return False
        return True

    async def _lacks_history(self, thread: Thread, kept: Sequence[PastTurn]) -> bool:
        """Whether the earlier messages were written elsewhere, and no model has heard of them."""
        if not thread.earlier or any(turn.status != "failed" for turn in kept):
            return False
        if not thread.turns and await self._transcript(archived=True):
            self._warn("the session was reset or rewound, so the model lacks the earlier messages")
            return False
        return True

    async def _stop_waiting(self, turns: Sequence[PastTurn]) -> None:
        """Stop a turn whose request the user has passed over, as it would hold up the new one."""
        answered = self.resumed if self._answers else {}
        if unended := {t.id for t in turns if not t.has_ended and t.id not in answered}:
            requests = await self._remote.deferred(self.session)
            for id in unended & {turn_id_of(id) for id in requests if requests[id]}:
                await (await self._remote.turn(id)).interrupt()
                self._warn(f"turn {id} was waiting for an answer, and the new message stopped it")

    async def _transcript(self, *, archived: bool = False) -> list[TranscriptEntry]:
        params = wire.TranscriptParams(self.session, archived)
        return cast(wire.Transcript, await self._remote.query("session/transcript", params)).entries

    def _key(self) -> str:
        """The same for a request and its retries, and for no other, even if a client reuses ids."""
        said = [message for message in self._run.messages if message.role == "user"]
        request = msgspec.json.encode([self._run.run_id, len(said), said[-1:]])
        return f"ag-ui:{hashlib.sha256(request).hexdigest()}"

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)


def _ids(turns: Sequence[PastTurn]) -> str:
    return ", ".join(turn.id for turn in turns)
