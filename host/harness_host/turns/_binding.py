"""Keeping a runtime's native thread in step with the session's transcript."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness_host.plugins._context_engine import GuardedEngine
from harness_host.store import StoredBinding
from harness_host.turns._transcript import Transcript
from harness_protocol import Assembled, Binding, Entry, Harness, RuntimePlan, ThreadState
from harness_protocol.hooks import TurnContext
from harness_protocol.plan import repair_history

# A native thread also holds its runtime's own instructions and tools, and needs room to answer.
_SHARE_FOR_NATIVE_HISTORY = 0.75


class ThreadBinding(Struct, kw_only=True):
    """One attempt's link between the session and the harness's thread.

    A thread misses the turns that ran on another runtime, and can be lost altogether. This works
    out which history the harness must be given, and records how far its thread has got. A harness
    that keeps no thread is given the whole history whenever it asks.
    """

    attempt_id: str
    harness: Harness
    context: TurnContext
    transcript: Transcript
    engine: GuardedEngine
    warn: Callable[[str], None]
    state: ThreadState = "new"
    binding: Binding | None = None
    _plan: RuntimePlan | None = None
    _whole: Assembled | None = None
    _handed_history: bool = False

    @property
    def is_native(self) -> bool:
        """Whether the harness keeps a thread of its own."""
        return self.harness.contract.history == "harness"

    async def prepare(self, plan: RuntimePlan) -> Assembled:
        """Load the binding. Returns what the thread has missed, and the engine's instructions."""
        self._plan = plan
        stored = self.transcript.binding(self.harness.id)
        if stored is not None and not stored.unsure:
            self.binding = stored.binding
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
        self.binding = binding
        self._advance(binding, unsure=self._handed_history)
        await self.transcript.store_bindings()

    def confirm(self) -> None:
        """The model answered on this thread, which proves that the thread has the history."""
        if self.binding is not None:
            self._advance(self.binding, unsure=False)

    def abandon(self) -> None:
        """Stop using a thread that holds this turn's message, or the next model gets it twice."""
        stored = self.transcript.binding(self.harness.id)
        if stored is not None and stored.covered == self.transcript.number:
            self.transcript.set_binding(self.harness.id, replace(stored, unsure=True))

    def _advance(self, binding: Binding, *, unsure: bool) -> None:
        binding = replace(binding, revision=self.attempt_id)
        stored = StoredBinding(binding, self.transcript.number, unsure)
        self.transcript.set_binding(self.harness.id, stored)

    async def _assemble_whole(self) -> Assembled:
        if self._whole is None:
            self._whole = await self._assemble(after=0)
            if self.is_native:
                has_past = self._whole.history and self.transcript.session.turns
                self.state = "rebuilt" if has_past else "new"
        return self._whole

    async def _assemble(self, *, after: int) -> Assembled:
        """The history since the turn with the number `after`, ready for the model's API."""
        assert self._plan is not None
        window = self._plan.context_tokens
        tokens = int(window * (_SHARE_FOR_NATIVE_HISTORY if self.is_native else 1))
        found = await self.transcript.history(
            after=after, tokens=tokens, summaries_of=None if self.is_native else self.harness.id
        )
        if found.cut:
            self.warn(
                f"part of the earlier conversation was cut to fit {window} "
                "tokens (contextTokens); the transcript keeps all of it"
            )
        if not (found.entries or self.engine.is_custom):
            return Assembled(())
        assembled = await self.engine.assemble(self.context, found.entries, tokens, self.warn)
        self._handed_history |= self.is_native and bool(found.entries)
        return replace(assembled, history=repair_history(assembled.history, self._plan.repair))
