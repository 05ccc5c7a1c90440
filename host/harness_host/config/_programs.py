"""The programs that a config names: harnesses and MCP servers."""

from pathlib import Path

from msgspec.structs import replace

from harness_host.config import _shape as shape
from harness_host.config._paths import resolve_command, resolve_env, resolve_path
from harness_host.config._places import mistake
from harness_protocol import HarnessSettings


def build_harness(name: str, settings: HarnessSettings, folder: Path) -> HarnessSettings:
    """A harness's settings, with its paths made absolute and its ids in lower case."""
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
