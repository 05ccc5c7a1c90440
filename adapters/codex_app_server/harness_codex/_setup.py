"""Asking one child for its settings and its models, and combining them with the host's."""

import os
from collections.abc import Awaitable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import anyio

from harness_codex import _conflicts, _variables
from harness_codex._launch import PROVIDER, Launch, Needs
from harness_codex._settings import (
    ConfigReply,
    Requirements,
    RequirementsReply,
    Settings,
    settings_error,
    unloadable_error,
)
from harness_codex._thinking import Model, ModelPage
from harness_codex._user_files import content, read_config
from harness_codex._versions import NO_FLAGS_VERSION, is_before
from harness_codex._wire import Json
from harness_protocol import HarnessContext, HarnessSettings
from harness_protocol.errors import ProtocolError
from harness_protocol.transport import Origin

T = TypeVar("T")

_REMEMBERED_PROJECTS = 64


class ChildConnection(Protocol):
    """What `Setup` uses of its child's connection."""

    context: HarnessContext
    settings: HarnessSettings
    origin: Origin
    version: str | None

    def call(self, method: str, params: object, result: type[T]) -> Awaitable[T]: ...


class Configuration(NamedTuple):
    """Codex's `own` settings in a workspace, and what follows from them.

    `config` is for each thread, and `notices` names the settings that give way to it. `needs` is
    what the child should have been started with.
    """

    own: Settings
    config: Json
    notices: list[str]
    needs: Needs


class Setup:
    """One child's configuration. `for_policy` holds the settings that the tool policy needs."""

    def __init__(self, connection: ChildConnection, launch: Launch) -> None:
        self._connection, self._launch = connection, launch
        self._asking = anyio.Lock(fast_acquire=True)
        self._listing = anyio.Lock(fast_acquire=True)
        self._requirements: Requirements | None = None
        self._known: dict[object, Configuration] = {}
        self._models: list[Model] | None = None
        self.for_policy: Json = {}
        self.complaint: str | None = None
        """Why Codex could not load its settings at its start. Only this tells the file and line."""

    async def read(self, workspace: str | None) -> Configuration:
        """Raises `ConfigError` if Codex cannot load its settings, or they cannot work."""
        key = tuple(self._project_settings(workspace)) if workspace else ()
        if known := self._known.get(key):
            return known
        async with self._asking:
            if key not in self._known:
                own = await self._ask(workspace if key else None)
                if len(self._known) == _REMEMBERED_PROJECTS:
                    del self._known[next(iter(self._known))]
                self._known[key] = self._combine(own)
            return self._known[key]

    async def models(self) -> list[Model]:
        """Codex's catalogue. It is empty if this Codex does not tell."""
        async with self._listing:
            if self._models is None:
                params = {"limit": 1000, "includeHidden": True}
                page = await self._call("model/list", params, ModelPage)
                self._models = page.data if page else []
        return self._models

    def _project_settings(self, workspace: str) -> Iterator[tuple[str, bytes]]:
        """The files in a workspace or above it, by which alone its settings differ from others'."""
        parts, home = workspace.split(os.sep), str(self._launch.home)
        for depth in range(len(parts), 0, -1):
            folder = os.sep.join([*parts[:depth], ".codex"])
            if folder != home and (data := content(f"{folder}/config.toml")):
                yield folder, data

    async def _ask(self, workspace: str | None) -> Settings:
        params = {"cwd": workspace, "includeLayers": True}
        reply = await self._call("config/read", params, ConfigReply)
        if reply is None:
            return Settings(read_config(self._launch.home))
        if reply.layers is None:  # A stand-in, or the replay of a recording.
            return Settings(reply.config)
        if self._requirements is None:
            managed = await self._call("configRequirements/read", None, RequirementsReply)
            self._requirements = (managed and managed.requirements) or Requirements()
            if isinstance(catalogue := reply.config.get("model_catalog_json"), str):
                self._connection.origin.add_file(catalogue)
        return Settings(reply.config, reply.layers, self._requirements)

    async def _call(self, method: str, params: Json | None, result: type[T]) -> T | None:
        """None if the program lacks the method: a stand-in may say so in any way."""
        try:
            return await self._connection.call(method, params, result)
        except ProtocolError as refusal:
            if (error := settings_error(refusal.message, self._launch.home)) is None:
                return None
        raise unloadable_error(self.complaint, self._launch.home) if self.complaint else error

    def _combine(self, own: Settings) -> Configuration:
        connection, launch = self._connection, self._launch
        account, settings = launch.account, connection.settings
        lacks_provider = account.has_own_provider and bool(own.layers) and own.provider != PROVIDER
        own = launch.given.over(own)
        reason = "a tool policy, a budget or os_sandbox needs another value"
        launch.given.require_agreement(self.for_policy, reason)
        for key in _variables.keys_in(own, account, settings):
            connection.context.secrets.add(key)
        _conflicts.require_policy(own, self.for_policy)
        if not account.has_own_provider:
            _variables.require_key(own, launch.home, settings)
        elif account.key and account.base_url is None:
            _conflicts.require_login_method(own, "apiKey", account.credential)
        # Before this release, Codex refuses a thread whose provider is not the process's, or lets
        # that provider have the login.
        flags = lacks_provider and is_before(connection.version, NO_FLAGS_VERSION)
        needs = launch.needs.joined(Needs(flags, _variables.named_in(own, account)))
        config = launch.thread_config(own) | self.for_policy
        notices = list(_conflicts.notices(own, config, launch, settings))
        return Configuration(own, config, notices, needs)
