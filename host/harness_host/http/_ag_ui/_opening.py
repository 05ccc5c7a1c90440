"""What a request does before its stream begins: it answers, undoes, submits and stops turns."""

from collections.abc import Collection
from typing import cast

from harness_host._api.session import MAX_KEY_CHARACTERS
from harness_host._errors import ConflictError, NotFoundError
from harness_host.http._ag_ui._input import AgUiResumeEntry, RunAgentInput
from harness_host.http._ag_ui._interrupts import answer_in, turn_id_of
from harness_host.http._ag_ui._prompt import attachments_of, options_of, prompt_of
from harness_host.http._ag_ui._thread import Thread
from harness_host.server import _messages as wire
from harness_host.server._remote import Remote
from harness_host.server._remote_messages import RemoteSubmitParams
from harness_host.store._turn_records import KeyTakenError, RecentTurn
from harness_protocol.errors import InputError

# A message whose turn is further back than this still finds that turn, by its idempotency key.
RECENT_TURNS = 1000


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
        self._options = options_of(run, self.warnings.append)
        self._answers = {
            entry.interrupt_id: answer_in(entry, f"resume[{number}]")
            for number, entry in enumerate(run.resume or ())
            if entry.status == "resolved"
        }

    async def act(self) -> list[str]:
        """Returns the ids of the turns that the run is to show, in order."""
        thread = Thread(self._run, await self._remote.recent_turns(self.session, RECENT_TURNS))
        turn = thread.retried or await self._turn_to_follow(thread)
        # A front end's Stop only disconnects. Its next message is the first sign of that.
        left = thread.known if turn is None and not self._answers else set()
        stopped = [each.id for each in thread.turns if each.id in left and not each.has_ended]
        await self._resume(thread, stopped)
        last = turn.id if turn else await self._send(thread)
        ahead = []
        for each in thread.turns:
            if each.id == last:
                break
            if each.id in stopped:
                await (await self._remote.turn(each.id)).interrupt()
                self.warnings.append(f"turn {each.id} had not ended, so the new message stopped it")
            if each.id in self.resumed or not (each.has_ended or each.id in stopped):
                ahead.append(each.id)
        return [*ahead, last]

    async def _turn_to_follow(self, thread: Thread) -> RecentTurn | None:
        """The turn that the request only wants to see more of. None if it needs a new one."""
        if not thread.new:
            known, unended = thread.known, [turn for turn in thread.turns if not turn.has_ended]
            turns = [turn for turn in thread.turns if turn.id in known] or unended
            return turns[-1] if turns else None
        if (turn := thread.repeated) is None or not turn.has_ended or self._run.resume:
            return turn
        if await self._is_replay_safe(turn):
            return None
        self.warnings.append("the agent may have acted on this message, so it is not run again")
        return turn

    async def _resume(self, thread: Thread, stopped: Collection[str]) -> None:
        turn_ids = {turn.id for turn in thread.turns}
        for number, entry in enumerate(self._run.resume or ()):
            turn_id = turn_id_of(entry.interrupt_id)
            try:
                if turn_id not in turn_ids:
                    raise NotFoundError("this thread has no interrupt with that id")
                if turn_id not in stopped:  # A denial would let its model go on meanwhile.
                    await self._answer(entry)
                self.resumed.setdefault(turn_id, []).append(entry.interrupt_id)
            except InputError as error:
                # A client cannot go on without resuming, even if the session has been deleted.
                problem = f"`resume[{number}]`: {error.message}"
                if not (entry.status == "cancelled" and isinstance(error, NotFoundError)):
                    raise type(error)(problem) from None
                self.warnings.append(problem)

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
            self.warnings.append(f"interrupt {id} was no longer open, so this answer is not used")

    async def _send(self, thread: Thread) -> str:
        """Submit the new messages as one turn, and return its id."""
        if not thread.new:
            raise InputError("`messages` does not end with a user message, and no turn is open")
        run, warn = self._run, self.warnings.append
        media = attachments_of(run, thread.new, warn)
        params = RemoteSubmitParams(
            session=self.session,
            prompt=prompt_of(run, thread.new, thread.unheard(), warn, has_media=bool(media)),
            files=media,  # The host tells the images among them by their content.
            idempotency_key=thread.key(),
            if_busy="queue",
            **self._options,
        )
        if (old := thread.replaced) and await self._undo(old, params):
            warn(f"turn {old.id} was undone, and this one takes its place")
        elif old:
            warn(f"turn {old.id} is not undone, as it may have acted or is not the last")
        elif difference := thread.difference:
            warn(difference)
        try:
            return cast(wire.Submitted, await self._remote.query("turn/submit", params)).turn_id
        except KeyTakenError as taken:  # Another run of the same message came first.
            return taken.id

    async def _undo(self, turn: RecentTurn, instead: RemoteSubmitParams) -> bool:
        """Undo a turn, unless it may have acted, or later ones would have to go with it.

        The model must not forget what it has done. And a history that lacks the later turns is no
        proof that the user has dropped them, since they may come from another tab.
        """
        if not await self._is_replay_safe(turn):
            return False
        try:
            await self._remote.undo_last(turn.id, instead)
        except ConflictError:
            return False
        return True

    async def _is_replay_safe(self, turn: RecentTurn) -> bool:
        return turn.has_ended and (await self._remote.turn(turn.id)).result.replay_safe
