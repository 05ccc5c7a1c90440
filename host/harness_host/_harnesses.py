"""The life of the registered harnesses: opened when first needed, and closed with the host."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import anyio

from harness_host._background import run_bounded
from harness_protocol import Binding, Harness, HarnessContext, Secrets, Tasks
from harness_protocol._contract.playback import Playback
from harness_protocol.deadlines import HOST_STOP_SECONDS, SLOW_STOP_SECONDS
from harness_protocol.transport import Watchdog

if TYPE_CHECKING:
    from harness_host.telemetry._recorder import Recorder


class Harnesses:
    """Opens, resets and closes a host's harnesses. Each gets its own folder in `state_dir`."""

    def __init__(
        self,
        registered: Mapping[str, Harness],
        *,
        state_dir: Path,
        tasks: Tasks,
        secrets: Secrets,
        recorder: "Recorder | None",
        private_files: Iterable[str | os.PathLike[str] | None],
        playback: Playback | None = None,
        watchdog: Watchdog | None = None,
    ) -> None:
        self._playback, self._watchdog = playback, watchdog
        self._private_files = tuple(Path(os.path.realpath(path)) for path in private_files if path)
        self._registered, self._state_dir = registered, state_dir
        self._tasks, self._secrets, self._recorder = tasks, secrets, recorder
        self._opening = {id: anyio.Lock() for id in registered}
        self._opened: dict[str, Harness] = {}
        self._resetting: dict[str, set[anyio.CancelScope]] = {id: set() for id in registered}
        self.ids = tuple(registered)

    async def open(self, harness: Harness) -> None:
        """Call `Harness.open`, unless that has been done."""
        if harness.id not in self._opened:
            async with self._opening[harness.id]:
                if harness.id not in self._opened:
                    await harness.open(self._context(harness))
                    self._opened[harness.id] = harness

    async def reset(self, id: str, session: str, binding: Binding | None) -> None:
        """Call `Harness.reset`, and raise whatever that raises, or `TimeoutError` if it hangs.

        A harness may take many resets one by one. So the time starts again whenever one succeeds.
        """
        harness, waiting = self._registered[id], self._resetting[id]
        with anyio.fail_after(HOST_STOP_SECONDS) as limit:
            waiting.add(limit)
            try:
                await self.open(harness)
                await harness.reset(session, binding)
            finally:
                waiting.remove(limit)
        for limit in waiting:
            limit.deadline = anyio.current_time() + HOST_STOP_SECONDS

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
            host_state_dir=self._state_dir,
            stop_seconds=SLOW_STOP_SECONDS,
            private_files=self._private_files,
            note=self._recorder.note if self._recorder else None,
            playback=self._playback,
            watchdog=self._watchdog,
        )
