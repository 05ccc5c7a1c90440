"""The programs that a config names: harnesses and MCP servers."""

import re
from pathlib import Path

from msgspec.structs import replace

from harness_host.config import _shape as shape
from harness_host.config._paths import resolve_command, resolve_env, resolve_path
from harness_host.config._places import mistake
from harness_protocol import HarnessSettings

_PLAIN_WORD = re.compile(r"[a-z0-9_][a-z0-9_.-]*")


def build_harness(name: str, settings: HarnessSettings, folder: Path) -> HarnessSettings:
    """A harness's settings, with its paths made absolute and its ids in lower case.

    With a launcher, `command` and `env` stay as they were written, for the far side to resolve.
    """
    if settings.kind and not settings.command:
        raise mistake(("harnesses", name), "a harness with a kind needs a command")
    settings = replace(
        settings,
        kind=settings.kind and settings.kind.strip().lower(),
        providers=tuple(provider.strip().lower() for provider in settings.providers),
    )
    if not settings.launcher:
        command = resolve_command(settings.command, folder)
        return replace(settings, command=command, env=resolve_env(settings.env))
    program, *arguments = settings.launcher  # An argument may be a path on the far side.
    if not program:
        raise mistake(("harnesses", name, "launcher"), "its first word is empty; name a program")
    if not _PLAIN_WORD.fullmatch(name):
        problem = "with a launcher, its id may pass through a shell"
        raise mistake(("harnesses", name), f"{problem}; use only letters, digits, _, . and -")
    return replace(settings, launcher=(*resolve_command([program], folder), *arguments))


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
    return replace(mcp, servers=servers)
