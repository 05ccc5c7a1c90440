"""`Replay`, which runs the turns of a recording again."""

import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Self, cast

from harness_host._api.host import Host
from harness_host._api.turn import Turn
from harness_host._handlers import Approve, Ask
from harness_host.testing._replay._answers import UserCode
from harness_host.testing._replay._config import ReplayConfig
from harness_host.testing._replay._file import attempts_in, read_steps
from harness_host.testing._replay._names import Names
from harness_host.testing._replay._player import Player
from harness_host.testing._replay._script import prepare
from harness_host.testing._replay._turns import ReplayedHarness, Turns
from harness_protocol import Harness, Plugin, Tool, open_tasks
from harness_protocol.errors import ConfigError, InputError


class Replay:
    """Runs the turns of a recording through the real adapters, with no program, key or network.

    Use it with `async with`, and iterate over it. Each item is a `Turn`, as from `Host.stream`.
    Host tools, approvals and questions get their recorded answers, except from those of `tools`,
    `approve` and `ask` that are given. `runtime` refuses a recording of any other.

    Raises `InputError` for a file that cannot be replayed. Where the host departs from the
    recording, the turn fails, or else the iteration does. Each error names the file and the line.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        runtime: str | None = None,
        tools: Iterable[Tool] = (),
        approve: Approve | None = None,
        ask: Ask | None = None,
        plugins: Sequence[Plugin] = (),
    ) -> None:
        self._path, self._plugins = Path(path), plugins
        steps = read_steps(self._path)
        self._code = UserCode(tools, approve, ask)
        self._code.has_answers = bool(attempts_in(steps))
        self._config = config = ReplayConfig(self._path, steps, plugins)
        self._steps = prepare(steps, config.rules, config.kinds, self._path)
        if not (attempts := attempts_in(self._steps)):
            raise InputError(f"{path}:{steps[0].line}: the recording holds no turn")
        for attempt, line in attempts:
            config.require_plain(attempt, line)
            if runtime is not None and not config.is_called(attempt.harness, runtime):
                raise InputError(
                    f"{path}:{line}: this is a recording of runtime {attempt.harness}, but the "
                    f"turn is pinned to {runtime}; leave the runtime out"
                )
        self._stack: AsyncExitStack | None = None

    async def __aenter__(self) -> Self:
        if self._stack is not None:
            raise RuntimeError("a Replay can be opened only once; make a new one")
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="harness-host-replay-"))
            names = Names(scratch := Path(folder).resolve())
            self._turns = turns = Turns(self._path, self._steps, names, self._code)
            stack.enter_context(turns.announce)
            stack.enter_context(turns.started)
            turns.host = self._host = host = self._make_host(scratch)
            tasks = await stack.enter_async_context(open_tasks())
            player = Player(self._path, self._steps, self._config.rules, names, turns, tasks)
            host._playback = player.connect
            await stack.enter_async_context(host)
            stack.callback(tasks.spawn(self._play, player).cancel)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        assert self._stack is not None
        await self._stack.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Turn:
        if self._stack is None:
            raise RuntimeError("the Replay is not open; use `async with Replay(...) as replay:`")
        turns = self._turns
        async for turn in turns.started:
            return turn
        for runner in turns.runners.values():
            await runner.wait_for()
        told = (runner.result and runner.result.error for runner in turns.runners.values())
        if (failure := turns.failure) and not any(e and failure.message in e.message for e in told):
            raise failure
        raise StopAsyncIteration

    async def _play(self, player: Player) -> None:
        with self._turns.announce:
            await player.play()

    def _make_host(self, scratch: Path) -> Host:
        (program := scratch / "replay").touch(0o700)  # It is empty, and never started.
        (home := scratch / "home").mkdir()
        config = self._config.build(self._turns.recorded.values(), program, home)
        try:
            host = Host(config, state_dir=scratch / "state", plugins=self._plugins)
        except ConfigError as error:
            line = attempts_in(self._steps)[0][1]
            raise InputError(f"{self._path}:{line}: its turns cannot be set up: {error}") from None
        registered = host._registry.harnesses
        for id, rules in self._config.rules.items():
            if harness := registered.get(id):
                wrapped = ReplayedHarness(harness, self._turns, may_sandbox=rules.sandboxes_itself)
                registered[id] = cast(Harness, wrapped)
        # Any other harness would really run, if a recording could get a turn onto it.
        for id in registered.keys() - self._config.rules.keys():
            del registered[id]
        return host
