"""The MCP servers that an editor names for one session."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from msgspec.structs import replace

from harness_host._api.host import Host
from harness_host.config import McpServer
from harness_host.tools.mcp._servers import McpServers
from harness_protocol import Secrets, Tool, Waits
from harness_protocol import _acp as acp
from harness_protocol.errors import ConfigError

# How much of a server's name is sure to be left in the names of its tools.
_PREFIX_CHARACTERS = 57
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
# To mask a path or a word such as "production" would only garble the transcript.
_NO_SECRET = re.compile(r"/.*|[a-z]+|application/[a-z]+")


class EditorServers:
    """One session's own MCP servers. They start at once, and run until `aclose` or the host's end.

    Nothing here fails the session: what is wrong becomes a warning. The config's rules know a tool
    only by its name, so a name that is the config's or a plugin's is not open to these servers.
    """

    def __init__(self, host: Host, specs: Sequence[acp.McpServer], cwd: str) -> None:
        self._host = host
        self._refusals: list[str] = []
        self._told: set[str] = set()
        settings = dict(self._read(specs, cwd))
        self._servers = McpServers(settings, None, host._tasks, host._secrets, host._watchdog)
        if settings:
            host._tasks.spawn(self._start)

    async def tools(self) -> tuple[list[Tool], list[str]]:
        """The tools for the next turn, and the warnings that the last turn did not get."""
        warnings, tools = list(self._refusals), []
        try:
            with Waits(warnings.append).as_current():
                listed = await self._servers.tools()
        except ConfigError as error:
            listed = []
            warnings.append(f"the editor's MCP servers are left out: {error.message}")
        prefixes = tuple(map(_prefix, self._host.config.mcp.servers))
        own = (tool.name for tool in self._host._options.get("tools") or ())
        taken = set(map(_folded, (*own, *self._host._registry.tools)))
        for tool in listed:
            if (name := _folded(tool.name)) in taken or name.startswith(prefixes):
                warnings.append(f"the editor's tool {tool.name} is left out: its name is taken")
            else:
                tools.append(tool)
        news, self._told = [each for each in warnings if each not in self._told], set(warnings)
        return tools, list(map(self._host._secrets.redact, news))

    async def aclose(self) -> None:
        await self._servers.aclose()

    async def _start(self) -> None:
        with suppress(ConfigError):  # `tools` meets it again, and tells the user.
            await self._servers.start()

    def _read(self, specs: Iterable[acp.McpServer], cwd: str) -> Iterator[tuple[str, McpServer]]:
        mcp, names = self._host.config.mcp, set[str]()
        configured = set(map(_prefix, mcp.servers))
        for spec in specs:
            _keep_secret(spec, self._host._secrets)
            name = given = spec.name.strip() or "server"
            try:
                if not mcp.from_editor.enabled:
                    raise ValueError("mcp.fromEditor.enabled is false")
                if _prefix(name) in configured:
                    raise ValueError("the config has a server of that name, which is used instead")
                settings = _settings(spec, cwd, needs_approval=mcp.from_editor.needs_approval)
            except ValueError as error:
                self._refusals.append(f"the editor's MCP server {name} is left out: {error}")
                continue
            count = 1
            while name in names:
                name = f"{given}-{(count := count + 1)}"
            names.add(name)
            yield name, settings


def _settings(spec: acp.McpServer, cwd: str, *, needs_approval: bool) -> McpServer:
    """A server's settings, with every text as it was given. Errors quote no value."""
    common = McpServer(required=False, needs_approval=needs_approval)
    if spec.type in ("http", "sse"):
        headers = {each.name: each.value.strip() for each in spec.headers}
        for name, value in headers.items():
            if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
                raise ValueError(f"its header {name!r} has a character that HTTP does not allow")
        if not re.match(r"(?i)https?://[^/?#]", spec.url):
            raise ValueError("its url must begin with http:// or https:// and a host")
        remote = replace(common, url=spec.url, headers=headers)
        return replace(remote, transport="sse") if spec.type == "sse" else remote
    if spec.type not in (None, "stdio"):
        raise ValueError(f"its type is {spec.type}; only stdio, http and sse are known")
    env = {each.name: each.value for each in spec.env}
    if not spec.command:
        raise ValueError("it has no command")
    if any("\0" in text for text in (spec.command, *spec.args, *env, *env.values())):
        raise ValueError("its command or its environment has a NUL character")
    if not all(name and "=" not in name for name in env):
        raise ValueError("the name of one of its variables is empty, or has an equals sign")
    program = os.path.join(cwd, spec.command) if os.sep in spec.command else spec.command
    return replace(common, command=(program, *spec.args), env=env, cwd=cwd)


def _keep_secret(spec: acp.McpServer, secrets: Secrets) -> None:
    """Mask these values whatever their names, since a server may repeat one in a result."""
    for value in (each.value.strip() for each in (*spec.env, *spec.headers)):
        if not _NO_SECRET.fullmatch(value):
            secrets.add(re.sub(r"^(Bearer|Basic) +", "", value))
    with suppress(ValueError):
        secrets.add(urlsplit(spec.url).password)


def _folded(name: str) -> str:
    """A name without what a rule of the tool policy, or a rewriting of the name, may ignore."""
    return re.sub("^mcp__+", "mcp_", re.sub("[^a-z0-9]", "_", name.lower()))


def _prefix(server: str) -> str:
    return _folded(f"{server}__")[:_PREFIX_CHARACTERS]
