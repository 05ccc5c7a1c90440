"""Keeping a runtime's native thread in step with the session's transcript."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy

from msgspec import Struct
from msgspec.structs import replace

from harness_host.plugins._context_engine import GuardedEngine
from harness_host.selection._pins import EMBEDDED
from harness_host.store import History, Omission, StoredBinding
from harness_host.tools._attachments import Attachments
from harness_host.tools._plain import plain_record
from harness_host.turns._histories import Histories
from harness_host.turns._transcript import Transcript
from harness_host.turns._writer import TurnWriter
from harness_protocol import Assembled, Binding, Branch, Entry, Harness, RuntimePlan, ThreadState
from harness_protocol.hooks import TurnContext
from harness_protocol.plan import repair_history

# A native thread also holds its runtime's own instructions and tools, and needs room to answer.
_SHARE_FOR_NATIVE_HISTORY = 0.75


class ThreadBinding(Struct, kw_only=True):
    """One attempt's link between the session and the harness's thread.

    A thread misses the turns that ran on another runtime, and can be lost altogether. This works
    out which history the harness must be given, and records how far its thread has got. A harness
    that keeps no thread is given the whole history whenever it asks. After a fork or a rewind
    there is no binding to resume, but a harness may go on from the `branch`.
    """

    attempt_id: str
    harness: Harness
    context: TurnContext
    transcript: Transcript
    writer: TurnWriter
    engine: GuardedEngine
    histories: Histories
    warn: Callable[[str], None]
    state: ThreadState = "new"
    binding: Binding | None = None
    branch: Branch | None = None
    _plan: RuntimePlan | None = None
    _whole: Assembled | None = None
    _handed_history: bool = False

    @property
    def is_native(self) -> bool:
        """Whether the harness keeps a thread of its own."""
        return self.harness.contract.history == "harness"

    @property
    def was_resumed(self) -> bool:
        """Whether the attempt ran on a thread that earlier turns had written to."""
        return self.is_native and self.state == "resumed"

    async def prepare(self, plan: RuntimePlan) -> Assembled:
        """Load the binding. Returns what the thread has missed, and the engine's instructions."""
        self._plan = plan
        stored = self.transcript.binding(self.harness.id)
        if stored is not None and not stored.unsure:
            self.binding = stored.binding
        elif self.harness.contract.branch:
            self.branch = self.transcript.take_branch(self.harness.id)
        if not self.is_native:
            self.state = "resumed" if self.transcript.session.turns else "new"
            extra = (await self._assemble_whole()).instructions if self.engine.is_custom else ""
            return Assembled((), extra)
        if stored is None or self.binding is None:
            return await self._assemble_whole()
        self.state = "resumed"
        return await self._assemble(after=stored.covered)

    async def history(self) -> Sequence[Entry]:
        """The whole conversation before this turn, as far as it fits."""
        return (await self._assemble_whole()).history

    async def bind(self, binding: Binding) -> None:
        """Store the link to the thread that the harness is about to use."""
        self.rebind(binding)
        await self.writer.bind(dict(self.transcript.bindings))

    def rebind(self, binding: Binding) -> None:
        """Change the link. That reaches the store with the turn's result."""
        self.binding = binding = plain_record(binding)
        self._advance(binding, unsure=self._handed_history)

    def confirm(self) -> None:
        """The model answered on this thread, which proves that the thread has the history."""
        if self.binding is not None:
            self._advance(self.binding, unsure=False)

    def abandon(self) -> None:
        """Stop using a thread that holds this turn's message, or the next model gets it twice."""
        stored = self.transcript.binding(self.harness.id)
        if stored is not None and stored.covered == self.transcript.number:
            self.discard()

    def discard(self) -> None:
        """Have the next attempt on this runtime start a new thread, from the transcript."""
        if (stored := self.transcript.binding(self.harness.id)) is not None:
            self.transcript.set_binding(self.harness.id, replace(stored, unsure=True))

    async def that_change_history(self, omissions: Sequence[Omission]) -> list[Omission]:
        """Those omissions that each give a history of their own, unlike today's."""
        seen, changing = [(await self._read(after=0)).entries], []
        for omission in omissions:
            if (entries := (await self._read(omission, after=0)).entries) not in seen:
                seen.append(entries)
                changing.append(omission)
        return changing

    def tell_of(self, omissions: Collection[Omission]) -> None:
        """Warn the user that the model is not given these parts."""
        what = "messages" if any(each.text for each in omissions) else "attachments"
        self.warn(
            f"{self.context.model} refused earlier {what} of this conversation"
            f"{'' if what == 'messages' else ', such as an image'}, so they are left out "
            "for it; the transcript keeps them"
        )

    def _advance(self, binding: Binding, *, unsure: bool) -> None:
        binding = replace(binding, revision=self.attempt_id)
        stored = StoredBinding(
            binding, self.transcript.number, unsure, self.harness.contract.branch
        )
        self.transcript.set_binding(self.harness.id, stored)

    async def _assemble_whole(self) -> Assembled:
        if self._whole is None:
            self._whole = await self._assemble(after=0)
            if self.is_native:
                has_past = self._whole.history and self.transcript.session.turns
                self.state = "rebuilt" if has_past else "new"
        return self._whole

    @property
    def _tokens(self) -> int:
        assert self._plan is not None
        return int(self._plan.context_tokens * (_SHARE_FOR_NATIVE_HISTORY if self.is_native else 1))

    @property
    def _omissions(self) -> tuple[Omission, ...]:
        return tuple(each for each in self.transcript.omissions if each.model == self.context.model)

    async def _read_kept(self, *, after: int) -> tuple[History, list[Entry] | None]:
        """Like `_read`, but from memory where that is safe. Then it may come repaired, too."""
        assert self._plan is not None
        harness, session = self.harness, self.context.session
        # A plugin's code in this process gets entries of its own, since it could change them.
        is_safe = harness.id == EMBEDDED or harness.placement == "child process"
        if session is None or self.is_native or self.engine.is_custom or not is_safe:
            return await self._read(after=after), None
        return await self.histories.read(
            session,
            self.transcript,
            tokens=self._tokens,
            runtime=harness.id,
            omissions=self._omissions,
            policy=self._plan.repair,
        )

    async def _read(self, *more: Omission, after: int) -> History:
        omissions, runtime = (*self._omissions, *more), self.harness.id
        return await self.transcript.history(
            after=after,
            tokens=self._tokens,
            summaries_of=None if self.is_native else runtime,
            omissions=omissions,
            data_of=runtime,
        )

    async def _assemble(self, *, after: int) -> Assembled:
        """The history since the turn with the number `after`, ready for the model's API."""
        assert self._plan is not None
        found, repaired = await self._read_kept(after=after)
        if found.cut:
            self.warn(
                f"part of the earlier conversation was cut to fit {self._plan.context_tokens} "
                "tokens (contextTokens); the transcript keeps all of it"
            )
        entries = found.entries
        if entries and entries[0].role == "compaction" and not entries[0].text:
            entries = entries[1:]
        # A harness without a thread gets the history in every turn, but the user is told once.
        is_handover = self.is_native or self.transcript.session.runtime != self.harness.id
        if len(entries) < len(found.entries) and is_handover and not after:
            self.warn(
                "an earlier compaction was lost, because its runtime did not reveal the summary; "
                "the model is given the longer history, which you can compact again"
            )
        # An omission that this turn is only trying out is reported once it has helped.
        omitted = found.omitted.intersection(self.transcript.session.omissions)
        is_new = any(each.last == self.transcript.session.last_turn for each in omitted)
        if is_new or (omitted and is_handover):
            self.tell_of(omitted)
        if not (entries or self.engine.is_custom):
            return Assembled(())
        if repaired is not None:
            return Assembled(repaired)
        assembled = await self.engine.assemble(self.context, entries, self._tokens, self.warn)
        self._handed_history |= self.is_native and bool(entries)
        # A thread is rebuilt from text, so it gets no image of an earlier tool call.
        shows_images = self.harness.contract.images and not self.is_native
        attachments = Attachments(
            shows_images, self._plan.context_tokens, takes_files=self.harness.contract.files
        )
        history = attachments.in_history(assembled.history, self._tokens)
        if self.engine.is_custom:  # It may change its entries later, while a harness keeps them.
            history = [deepcopy(e) if e.call or e.provider_data else e for e in history]
        return replace(assembled, history=repair_history(history, self._plan.repair))
