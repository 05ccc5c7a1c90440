"""The host: the one object that a program holds."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

from harness_host._options import Options, TurnOptions, check_text, check_values, narrow
from harness_host._selection import Selection, Selector
from harness_host.config import load_config
from harness_host.plugins._registry import Handler, Registry
from harness_protocol import Plugin, Secrets, TurnResult, open_tasks
from harness_protocol.errors import InputError

# Selecting needs none of these, and `harness-host status` should start quickly.
if TYPE_CHECKING:
    from harness_host._services import Services
    from harness_host._session import Session
    from harness_host._survey import HarnessInfo, ModelInfo
    from harness_host._turn import Turn
    from harness_host.store import SearchHit, SessionInfo

StrPath = str | os.PathLike[str]

MAX_SEARCH_CHARACTERS = 1024

log = logging.getLogger("harness_host")


class Host:
    """Runs turns on harnesses. Use it with `async with`; leaving ends every turn and child.

    `config` is a path or a mapping, by default the user's own file. `record` names a file for
    the children's wire traffic. Raises `ConfigError` for a bad config or plugin.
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
        self._selector = Selector(self.config, self._registry)
        self._secrets = Secrets()
        for provider in self._registry.providers.values():
            self._secrets.add(os.environ.get(provider.key_env or ""))
        for entry in self.config.providers.values():
            self._secrets.add(entry.api_key)
        if path := self.config.research_capture:
            from harness_host.plugins._capture import research_capture

            capture = research_capture(path, self._secrets)
            self._registry.add_hook("agent_end", Handler("researchCapture", capture))
        self._record = record
        self._services: Services | None = None

    async def __aenter__(self) -> Self:
        from harness_host._services import Services

        if self._services is not None:
            raise RuntimeError("a Host can be opened only once; make a new one")
        async with AsyncExitStack() as stack:
            self._services = Services(
                self.config,
                self._registry,
                self._selector,
                self._secrets,
                tasks=await stack.enter_async_context(open_tasks()),
                state_dir=self.state_dir,
                record=self._record,
            )
            stack.push_async_callback(self.aclose)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def aclose(self) -> None:
        """Interrupt every turn, let hooks finish, and stop every child.

        Bounded, repeatable, and safe from any task, even a cancelled one. In a tool or a hook,
        which the closing waits for, it returns at once.
        """
        if self._services is not None:
            await self._services.aclose()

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
        from harness_host._session import Session

        return Session(self, key, options)

    def select(self, model: str | None = None, **options: Any) -> Selection:
        """What a turn with these options, such as `agent`, would run on. Starts no process."""
        return self._select(narrow(self._options, {**options, "model": model}))

    async def search(
        self, words: str, *, session: str | None = None, limit: int = 20
    ) -> list[SearchHit]:
        """Stored entries that hold all the words, newest first. The words are text, not syntax."""
        check_text(words, "the search")
        check_text(session or "", "session")
        if len(words) > MAX_SEARCH_CHARACTERS:
            raise InputError(f"the search is over the limit of {MAX_SEARCH_CHARACTERS} characters")
        if not 1 <= limit <= sys.maxsize:
            raise InputError(f"limit is {limit}; it must be from 1 to {sys.maxsize}")
        return await self._open_services().store.search(words, session=session, limit=limit)

    async def sessions(self) -> list[SessionInfo]:
        """The stored sessions, the one used last first."""
        return await self._open_services().store.sessions()

    async def models(self) -> list[ModelInfo]:
        """Every model that the config or a provider names, with its runtime."""
        from harness_host._survey import list_models

        return list_models(self._open_services())

    async def harnesses(self) -> list[HarnessInfo]:
        """Every runtime. This starts each program, for its version, login and models."""
        from harness_host._survey import list_harnesses

        return await list_harnesses(self._open_services())

    def _open_turn(
        self, prompt: str, options: TurnOptions, *, stream: bool
    ) -> AbstractAsyncContextManager[Turn]:
        from harness_host._turn import open_turn
        from harness_host.turns._runner import Runner

        merged = narrow(self._options, options, turn=True)
        prompt = "" if prompt is None else prompt  # None would mean a compaction.
        return open_turn(lambda: Runner(self._open_services(), None, prompt, merged, stream=stream))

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

    def _open_services(self) -> Services:
        if self._services is None:
            raise RuntimeError("the Host is not open; use it as `async with Host(...) as host:`")
        if not self._services.is_open:
            raise RuntimeError("the Host is closed")
        return self._services


def _resolve_state_dir(given: StrPath | None) -> Path:
    if not (given := given or os.environ.get("HARNESS_HOST_HOME")):
        import platformdirs

        given = platformdirs.user_state_dir("harness-host")
    return Path(given).expanduser().absolute()
