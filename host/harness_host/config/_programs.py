"""The programs that a config names: harnesses and MCP servers."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from harness_host.config import _shape as shape
from harness_host.config._agents import Agent
from harness_host.config._decoder import Decoder
from harness_host.config._paths import resolve_command, resolve_env, resolve_path, split_command
from harness_host.config._places import Place, mistake
from harness_protocol import HarnessSettings

_WIDER_THAN: dict[str | None, tuple[str, ...]] = {
    "read-only": ("workspace-write", "full"),
    "workspace-write": ("full",),
}


def app_server_place(harness: str) -> Place:
    return ("plugins", "entries", harness, "config", "appServer")


def build_harnesses(
    file: shape.ConfigFile, written: dict[str, Any], agents: Collection[Agent], decoder: Decoder
) -> dict[str, HarnessSettings]:
    """The config's `harnesses`, completed by each plugin's `appServer`."""
    harnesses = dict(file.harnesses)
    for spelt, entry in written["plugins"]["entries"].items() if file.plugins.entries else ():
        name = spelt.strip().lower()
        settings = entry.get("config") or {}
        for key in settings:
            if key != "appServer" and re.fullmatch("(?i)app[-_]?server", key):
                place = (*app_server_place(name)[:-1], key)
                raise mistake(place, "unknown key; did you mean 'appServer'?")
        if (section := settings.get("appServer")) is not None:
            place = app_server_place(name)
            server = decoder.decode(section, shape.AppServer, place)
            _refuse_wider_access(server, agents, place)
            harnesses[name] = _with_app_server(harnesses.get(name), server, place, decoder)
    return {name: _resolved(name, entry, decoder.folder) for name, entry in harnesses.items()}


def _refuse_wider_access(server: shape.AppServer, agents: Collection[Agent], place: Place) -> None:
    """Only `access` confines a harness here, so it must be as strict as these keys ask."""
    broken_by = {
        "sandbox": _WIDER_THAN.get(server.sandbox, ()),
        "mode": () if server.mode == "yolo" else ("full",),
        "approvalPolicy": () if server.approval_policy == "never" else ("full",),
    }
    for key, levels in broken_by.items():
        if access := next((agent.access for agent in agents if agent.access in levels), None):
            problem = f'it cannot be enforced with access: "{access}"; remove one of the two'
            raise mistake((*place, key), problem)


def _with_app_server(
    own: HarnessSettings | None, server: shape.AppServer, place: Place, decoder: Decoder
) -> HarnessSettings:
    settings = own or HarnessSettings()
    if settings.command:
        return settings
    if server.transport != "stdio":
        decoder.unresolved[*place, "transport"] = 'only "stdio" is supported; name a command'
    if server.request_timeout_ms and own is None:
        settings = replace(settings, request_timeout_seconds=server.request_timeout_ms / 1000)
    if not server.command:
        return settings
    args = server.args
    if isinstance(args, str):
        args = tuple(split_command(args, decoder.folder, (*place, "args")))
    return replace(settings, command=(*server.command, *args))


def _resolved(name: str, settings: HarnessSettings, folder: Path) -> HarnessSettings:
    if settings.kind and not settings.command:
        raise mistake(("harnesses", name), "a harness with a kind needs a command")
    return replace(
        settings,
        kind=settings.kind and settings.kind.strip().lower(),
        command=resolve_command(settings.command, folder),
        env=resolve_env(settings.env),
        providers=tuple(provider.strip().lower() for provider in settings.providers),
    )


def build_mcp(mcp: shape.Mcp, folder: Path) -> shape.Mcp:
    """The enabled servers, each with its `args` folded into its `command`."""
    servers = {}
    for name, server in mcp.servers.items():
        if not server.enabled:
            continue
        if bool(server.command) == bool(server.url):
            raise mistake(("mcp", "servers", name), "it needs either a command or a url")
        cwd = resolve_path(server.cwd, folder) if server.cwd else None
        command = resolve_command((*server.command, *server.args), Path(cwd or folder))
        env = resolve_env(server.env)
        servers[name] = replace(server, command=command, args=(), env=env, cwd=cwd)
    return shape.Mcp(servers=servers)
