"""The host: the one object that a program holds."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

import anyio

from harness_host._api.arguments import check_count, prefix_of, seconds_of, time_ago, time_since
from harness_host._api.credentials import server_secrets
from harness_host._api.parts import HostParts, StrPath
from harness_host._errors import NotFoundError
from harness_host._spec import (
    Options,
    TurnOptions,
    TurnSettings,
    TurnSpec,
    check_text,
    check_values,
    make_spec,
    narrow,
)
from harness_host.config import load_config
from harness_host.plugins._registry import Handler, Registry
from harness_host.selection._selector import Selection, Selector
from harness_protocol import Plugin, Secrets, TokenUsage, TurnResult, open_tasks
from harness_protocol.errors import InputError, StorageError

# A host that is never opened needs none of these, and `harness-host status` should start quickly.
if TYPE_CHECKING:
    from harness_host._api.inventory import HarnessInfo, ModelInfo
    from harness_host._api.session import Session
    from harness_host._api.turn import Turn
    from harness_host._handlers import Always, ApprovalRequest, Handlers, InputRequest
    from harness_host.store import SearchHit, SessionInfo
    from harness_host.turns._runner import Runner
    from harness_host.turns._tracker import Tracker

MAX_SEARCH_CHARACTERS = 1024

log = logging.getLogger("harness_host")


class Host(HostParts):
    """Runs turns on harnesses. Use it with `async with`; leaving ends every turn and child.

    `config` is a path or a mapping, by default the user's own file. `record` names a file for
    the runtimes' traffic, which `harness_host.testing.Replay` plays.
    Raises `ConfigError` for a bad config or plugin.

    An open host belongs to its process. A forked child makes its own, and using the parent's
    there raises `RuntimeError`.
    """

    def __init__(
        self,
        config: StrPath | Mapping[str, Any] | None = None,
        *,
        state_dir: StrPath | None = None,
        plugins: Sequence[Plugin] = (),
        record: StrPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._options: Options = narrow({}, options)
        self.config = load_config(config)
        self.state_dir = _resolve_state_dir(state_dir)
        self._registry = Registry(self.config, plugins)
        if any(settings.launcher for settings in self.config.harnesses.values()):
            from harness_host._launcher import use_launchers

            use_launchers(self._registry, self.config)
        self._selector = Selector(self.config, self._registry)
        self._secrets = Secrets()
        for provider in self._registry.providers.values():
            self._secrets.add(os.environ.get(provider.key_env or ""))
        for entry in self.config.providers.values():
            self._secrets.add(entry.api_key)
        for secret in server_secrets(self.config):
            self._secrets.add(secret)
        if path := self.config.research_capture:
            from harness_host.plugins._capture import research_capture

            capture = research_capture(path, self._secrets)
            self._registry.add_hook("agent_end", Handler("researchCapture", capture))
        self._record = record
        self._playback = None  # Only a `Replay` sets this.
        self._state = "new"

    async def __aenter__(self) -> Self:
        if self._state != "new":
            raise RuntimeError("a Host can be opened only once; make a new one")
        async with AsyncExitStack() as stack:
            self._build_parts(await stack.enter_async_context(open_tasks()))
            self._state, self._pid = "open", os.getpid()
            stack.push_async_callback(self.aclose)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(
        self, _: object = None, error: BaseException | None = None, *__: object
    ) -> None:
        if self._pid != os.getpid():
            from harness_host._api.fork import end_fork

            end_fork(error)
        await self._stack.aclose()

    async def aclose(self, drain: float | timedelta = 0) -> None:
        """Take no new turn, and give the running ones `drain` seconds. Then interrupt them, let
        hooks finish, and stop every child. Submitted turns that are queued or waiting stay stored.

        This takes a bounded time, can be repeated, and is safe from any task, even a cancelled one.
        Closing waits for tools and hooks, so a call from one of those returns at once.
        """
        seconds = seconds_of(drain, "drain")
        if self._state == "new" or self._pid != os.getpid():
            return
        with anyio.CancelScope(shield=True):
            closes_at = min(self._scheduler.closes_at, anyio.current_time() + seconds)
            self._scheduler.closes_at = closes_at  # A later call can cut a drain short.
            if self._scheduler.takes_turns:
                self._scheduler.takes_turns = False
                try:
                    self._tasks.spawn(self._close)
                except RuntimeError:  # asyncio is exiting, and has cancelled our task group.
                    await self._close()
            if not self._scheduler.is_caller_a_turn:
                await self._closed.wait()

    async def run(self, prompt: str, **options: Unpack[TurnOptions]) -> TurnResult:
        """Run a one-off turn, of which nothing is stored. A failed one raises `HostError`.

        Cancelling interrupts the turn.
        """
        async with self._open_turn(prompt, options, stream=False) as turn:
            return await turn.wait()

    def stream(
        self, prompt: str, **options: Unpack[TurnOptions]
    ) -> AbstractAsyncContextManager[Turn]:
        """Run a one-off turn and iterate over its events. Leaving early interrupts it."""
        return self._open_turn(prompt, options, stream=True)

    def session(self, key: str, **options: Unpack[Options]) -> Session:
        """The conversation with this key. It is stored from its first turn on."""
        from harness_host._api.session import Session

        return Session(self, key, options)

    async def turn(self, id: str) -> Turn:
        """The handle of a stored turn, from any process. An unknown id raises `InputError`."""
        from harness_host._api.turn import Turn

        check_text(id, "a turn's id")
        if (stored := await self._open_tracker().look(id)) is None:
            raise NotFoundError(f"there is no turn {id!r} in {self._store.location}")
        turn = Turn(id, stored.session, self._tracker)
        if stored.state == "ended":
            await turn.status()  # So that `result` is there from the start.
        return turn

    async def work(self, concurrency: int = 16, **options: Unpack[Options]) -> None:
        """Run submitted turns, in order within each session, until the host has closed.

        `options` are laid over the host's. The turns get the tools and handlers among those, and
        the others where they set none. Cancelling takes no more turns, and leaves those that are
        running to the host.
        """
        await self._work(concurrency, options)

    async def requests(
        self, session: str | None = None, *, prefix: str | None = None
    ) -> list[ApprovalRequest | InputRequest]:
        """The approvals and questions that wait for an answer, oldest first.

        `prefix` is the start of their sessions' keys.
        """
        from harness_host.turns._answers import open_requests

        check_text(session or "", "session")
        prefix, inbox = prefix_of(prefix), self._open_store().inbox
        return await open_requests(session, prefix, inbox, self._scheduler.all_runners)

    async def answer(self, id: str, value: bool | Always | str | Mapping[str, Any]) -> bool:
        """Answer a request as its handler would. False if it was answered or withdrawn before.

        An unknown id, or a value that does not fit the request, raises `InputError`.
        """
        return await self._answer(id, value, prefix="")

    def select(self, model: str | None = None, **options: Any) -> Selection:
        """What a turn with these options, such as `agent`, would run on. Starts no process."""
        return self._select(narrow(self._options, {**options, "model": model}))

    async def search(
        self, words: str, *, session: str | None = None, prefix: str | None = None, limit: int = 20
    ) -> list[SearchHit]:
        """Stored entries that hold all the words, newest first. The words are text, not syntax.

        `prefix` is the start of their sessions' keys.
        """
        check_text(words, "the search")
        check_text(session or "", "session")
        if len(words) > MAX_SEARCH_CHARACTERS:
            raise InputError(f"the search is over the limit of {MAX_SEARCH_CHARACTERS} characters")
        check_count(limit, "limit")
        prefix = prefix_of(prefix)
        return await self._open_store().search(words, session=session, prefix=prefix, limit=limit)

    async def sessions(
        self,
        *,
        prefix: str | None = None,
        limit: int | None = None,
        after: SessionInfo | None = None,
    ) -> list[SessionInfo]:
        """The sessions whose keys begin with `prefix`, the one used last first.

        For the next page, give the last row of this one as `after`.
        """
        from harness_host.store import SessionInfo

        prefix = prefix_of(prefix)
        check_count(1 if limit is None else limit, "limit")
        if not isinstance(after, SessionInfo | None):
            raise InputError(f"after must be the last row of a page, not a {type(after).__name__}")
        check_text("" if after is None else after.key, "the key of after")
        last = None if after is None else (after.updated_at, after.key)
        return await self._open_store().sessions(prefix=prefix, limit=limit, after=last)

    async def usage(
        self, *, prefix: str | None = None, since: datetime | timedelta | float | None = None
    ) -> dict[str, TokenUsage]:
        """What the stored turns have used, by model. A turn counts from when it has ended.

        `prefix` is the start of the sessions' keys. `since` is a `datetime`, a Unix time, or a
        `timedelta` back from now.
        """
        prefix = prefix_of(prefix)
        start = None if since is None else time_since(since)
        return await self._open_store().usage(prefix=prefix, since=start)

    async def prune(
        self, older_than: timedelta | float | datetime, *, prefix: str | None = None
    ) -> int:
        """Delete the sessions that have been idle for so long, one by one, and count them.

        A session with a turn that is queued, running or waiting is not idle. `prefix` is the start
        of the sessions' keys.
        """
        before, prefix = time_ago(older_than, "older_than"), prefix_of(prefix)
        self._open_store()
        return await self._eraser.prune(before, prefix)

    async def models(self) -> list[ModelInfo]:
        """Every model that the config or a provider names, with its runtime."""
        return self._open_inventory().models()

    async def harnesses(self) -> list[HarnessInfo]:
        """Every runtime. This starts each program, for its version, login and models."""
        return await self._open_inventory().harnesses()

    async def _answer(self, id: str, value: object, *, prefix: str) -> bool:
        from harness_host.turns._answers import answer

        inbox = self._open_store().inbox
        return await answer(id, value, prefix, inbox, self._scheduler.all_runners, self._wake)

    async def _work(
        self, concurrency: int, options: Options, on_ready: Callable[[], None] = lambda: None
    ) -> None:
        from harness_host.telemetry._measuring import watch_requests
        from harness_host.turns._submitted import SubmittedRunner
        from harness_host.turns._worker import Worker

        check_count(concurrency, "concurrency")
        check_values(own := narrow(self._options, options))
        store, (defaults, handlers) = self._open_store(), make_spec(own)
        watch_requests(store, self._tasks)
        worker = Worker(
            concurrency=concurrency,
            defaults=defaults,
            handlers=handlers,
            new_runner=partial(SubmittedRunner, **self._runner_parts),
            on_ready=on_ready,
            config=self.config,
            selector=self._selector,
            store=store,
            scheduler=self._scheduler,
            tracker=self._tracker,
            wakeups=self._wakeups,
            background=self._background,
        )
        try:
            await worker.check_store()
            await (worker.run() if self._engine is None else self._engine.work(worker))
        except (StorageError, RuntimeError):
            if self._scheduler.takes_turns:  # Otherwise we have closed the store or the engine.
                raise
        await self._closed.wait()

    def _open_turn(
        self, prompt: str, options: TurnOptions, *, stream: bool
    ) -> AbstractAsyncContextManager[Turn]:
        from harness_host._api.turn import open_turn

        spec, handlers = make_spec(narrow(self._options, options, turn=True), prompt=prompt)

        def start() -> tuple[Runner, Tracker]:
            return self._open_scheduler().accept(spec, handlers, stream=stream), self._tracker

        return open_turn(start)

    async def _submit(self, spec: TurnSpec, handlers: Handlers) -> tuple[str, TurnSettings]:
        from harness_host.turns._submit import submit

        store = self._open_store()
        store_turn = partial(
            submit,
            spec,
            handlers,
            config=self.config,
            selector=self._selector,
            store=store,
            tracker=self._tracker,
            background=self._background,
            secrets=Secrets(self._secrets),  # The keys, without any session's secret answers.
        )
        if self._engine is None:
            return await store_turn()
        assert spec.session is not None
        return await self._engine.submit(spec.session, lambda tell: store_turn(on_checked=tell))

    def _select(self, options: Options, recorded: str | None = None) -> Selection:
        check_values(options)
        agent = self.config.agent(options.get("agent"))
        choice = self._selector.select(
            options.get("model") or agent.model,
            agent=agent,
            runtime=options.get("runtime"),
            channel=options.get("channel"),
            access=options.get("access") or agent.access,
            recorded=recorded,
        )
        for warning in choice.warnings:
            log.warning("%s", warning)
        return choice.selection


def _resolve_state_dir(given: StrPath | None) -> Path:
    if not (given := given or os.environ.get("HARNESS_HOST_HOME")):
        import platformdirs

        given = platformdirs.user_state_dir("harness-host")
    return Path(given).expanduser().absolute()
