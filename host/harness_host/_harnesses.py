"""The life of the registered harnesses: opened when first needed, and closed with the host."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import anyio

from harness_host._background import run_bounded
from harness_host.telemetry._recorder import Recorder
from harness_protocol import Binding, Harness, HarnessContext, Secrets, Tasks


class Harnesses:
    """Opens, resets and closes a host's harnesses. Each gets its own folder in `state_dir`."""

    def __init__(
        self,
        registered: Mapping[str, Harness],
        *,
        state_dir: Path,
        tasks: Tasks,
        secrets: Secrets,
        recorder: Recorder | None,
    ) -> None:
        self._registered, self._state_dir = registered, state_dir
        self._tasks, self._secrets, self._recorder = tasks, secrets, recorder
        self._opening = {id: anyio.Lock() for id in registered}
        self._opened: dict[str, Harness] = {}

    async def open(self, harness: Harness) -> None:
        """Call `Harness.open`, unless that has been done."""
        if harness.id not in self._opened:
            async with self._opening[harness.id]:
                if harness.id not in self._opened:
                    await harness.open(self._context(harness))
                    self._opened[harness.id] = harness

    async def reset(self, session: str, bindings: Mapping[str, Binding]) -> None:
        """Tell every harness that a session starts afresh. A failure is logged."""

        async def reset(harness: Harness) -> None:
            await self.open(harness)
            await harness.reset(session, bindings.get(harness.id))

        async with anyio.create_task_group() as group:
            for id, harness in self._registered.items():
                work = partial(reset, harness)
                group.start_soon(run_bounded, f"resetting {id}", work, self._secrets)

    async def aclose(self) -> None:
        """Close the open harnesses, all at once. A failure is logged."""
        async with anyio.create_task_group() as group:
            for id, harness in self._opened.items():
                group.start_soon(run_bounded, f"closing {id}", harness.aclose, self._secrets)

    def _context(self, harness: Harness) -> HarnessContext:
        return HarnessContext(
            state_dir=self._state_dir / "harnesses" / harness.id,
            tasks=self._tasks,
            secrets=self._secrets,
            tap=self._recorder.tap if self._recorder else None,
        )
