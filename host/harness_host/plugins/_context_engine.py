"""Calling a plugin's context engine."""

from collections.abc import Awaitable, Callable, Sequence

import anyio

from harness_host.plugins._hooks import OBSERVE_SECONDS, call_user_code
from harness_protocol import Assembled, ContextEngine, Entry, TurnResult
from harness_protocol.hooks import TurnContext


class GuardedEngine:
    """The chosen context engine, with a time limit on each call.

    If it fails, the default engine takes its place for the rest of the host's life. `is_custom`
    says whether a plugin's engine is still in use.
    """

    def __init__(self, chosen: ContextEngine | None) -> None:
        self.is_custom = chosen is not None
        self._engine = chosen or ContextEngine()

    async def assemble(
        self, turn: TurnContext, history: Sequence[Entry], tokens: int, warn: Callable[[str], None]
    ) -> Assembled:
        assembled = Assembled(history)
        if not self.is_custom:
            return assembled

        async def ask(engine: ContextEngine) -> None:
            nonlocal assembled
            answer = await engine.assemble(turn, history, tokens)
            if not all(isinstance(entry, Entry) for entry in answer.history):
                raise TypeError("the history that it assembled holds something that is no Entry")
            assembled = answer

        await self._guard(ask, warn)
        return assembled

    async def after_turn(
        self,
        turn: TurnContext,
        entries: Sequence[Entry],
        result: TurnResult,
        warn: Callable[[str], None],
    ) -> None:
        async def tell(engine: ContextEngine) -> None:
            for entry in entries:
                if entry.role == "compaction":
                    await engine.compacted(turn, entry.text)
            if result.status == "completed":
                await engine.ingest(turn, entries)
            await engine.after_turn(turn, result)

        await self._guard(tell, warn)

    async def _guard(
        self, use: Callable[[ContextEngine], Awaitable[None]], warn: Callable[[str], None]
    ) -> None:
        try:
            with anyio.fail_after(OBSERVE_SECONDS):
                await call_user_code(use, self._engine)
        except Exception as error:
            self._engine, self.is_custom = ContextEngine(), False
            warn(f"the context engine failed, so the default one takes over: {error!r}")
