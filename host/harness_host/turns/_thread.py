"""An attempt's native thread as the host sees it: its binding, and what it has yet to be told."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from harness_host.plugins._engine import Engine
from harness_host.store import StoredBinding
from harness_host.turns._mirror import Mirror
from harness_protocol import Assembled, Binding, Entry, Harness, RuntimePlan, ThreadState
from harness_protocol.hooks import TurnContext
from harness_protocol.plan import repair_history

# A native thread also holds its runtime's own instructions and tools, and needs room to answer.
_SHARE_FOR_NATIVE_HISTORY = 0.75


class Thread(Struct, kw_only=True):
    attempt_id: str
    harness: Harness
    plan: RuntimePlan
    turn: TurnContext
    mirror: Mirror
    engine: Engine
    warn: Callable[[str], None]
    state: ThreadState = "new"
    binding: Binding | None = None
    _whole: Assembled | None = None
    _handed_history: bool = False

    @property
    def is_native(self) -> bool:
        return self.harness.contract.history == "harness"

    async def prepare(self) -> Assembled:
        """What the thread has missed, and the context engine's instructions."""
        stored = self.mirror.binding(self.harness.id)
        if stored is not None and not stored.unsure:
            self.binding = stored.binding
        if not self.is_native:
            self.state = "resumed" if self.mirror.state.turns else "new"
            extra = (await self._assemble_whole()).instructions if self.engine.is_custom else ""
            return Assembled((), extra)
        if stored is None or self.binding is None:
            return await self._assemble_whole()
        self.state = "resumed"
        return await self._assemble(after=stored.covered)

    async def history(self) -> Sequence[Entry]:
        return (await self._assemble_whole()).history

    async def bind(self, binding: Binding) -> None:
        self.binding = binding
        self._advance(binding, unsure=self._handed_history)
        await self.mirror.store_bindings()

    def confirm(self) -> None:
        """The model answered on this thread, so it holds the conversation up to this turn."""
        if self.binding is not None:
            self._advance(self.binding, unsure=False)

    def abandon(self) -> None:
        """The next model must not find the user's message in the thread already."""
        if (
            stored := self.mirror.binding(self.harness.id)
        ) and stored.covered == self.mirror.number:
            self.mirror.set_binding(self.harness.id, replace(stored, unsure=True))

    def _advance(self, binding: Binding, *, unsure: bool) -> None:
        binding = replace(binding, revision=self.attempt_id)
        self.mirror.set_binding(self.harness.id, StoredBinding(binding, self.mirror.number, unsure))

    async def _assemble_whole(self) -> Assembled:
        if self._whole is None:
            self._whole = await self._assemble(after=0)
            if self.is_native:
                self.state = "rebuilt" if self._whole.history and self.mirror.state.turns else "new"
        return self._whole

    async def _assemble(self, *, after: int) -> Assembled:
        tokens = int(
            self.plan.context_tokens * (_SHARE_FOR_NATIVE_HISTORY if self.is_native else 1)
        )
        found = await self.mirror.history(
            after=after, tokens=tokens, summaries_of=None if self.is_native else self.harness.id
        )
        if found.cut:
            self.warn(
                f"part of the earlier conversation was cut to fit {self.plan.context_tokens} "
                "tokens (contextTokens); the transcript keeps all of it"
            )
        assembled = await self.engine.assemble(self.turn, found.entries, tokens, self.warn)
        self._handed_history |= self.is_native and bool(found.entries)
        return replace(assembled, history=repair_history(assembled.history, self.plan.repair))
