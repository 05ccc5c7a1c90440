"""`examine`, which runs every check, and the checks of the config and the tools."""

import re
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from harness_host._api.host import Host
from harness_host.config import Config
from harness_host.config._places import spell
from harness_host.doctor._engine import check_engine
from harness_host.doctor._finding import Finding
from harness_host.doctor._options import check_bubblewrap
from harness_host.doctor._repair import judge_legacy_refs
from harness_host.doctor._runtimes import RuntimeChecks
from harness_host.doctor._store import check_store
from harness_host.plugins._discovery import discover
from harness_host.plugins._registry import Registry
from harness_host.selection._pins import ignored_pins
from harness_host.turns._prepare import Preparer
from harness_host.turns._schemas import usable_names
from harness_protocol import Waits
from harness_protocol.errors import HostError


async def examine(host: Host) -> list[Finding]:
    """Check an open host. This starts its programs, but runs no turn."""
    # The checks use the host's own parts, so that they find what a turn would find.
    inventory, store = host._open_inventory(), host._open_store(tidy=False)
    config, registry, preparer = host.config, host._registry, host._preparer
    tools, tool_findings = await _check_tools(preparer)
    runtimes = RuntimeChecks(config, registry.harnesses, host._selector, inventory, preparer, tools)
    findings = [
        *_check_config(config, registry),
        *_check_older_forms(config, registry),
        *await runtimes.run(),
        await check_bubblewrap(),
        *tool_findings,
        *(stored := await check_store(store, config.store, host.state_dir)),
        *await check_engine(host, has_store=all(each.status != "error" for each in stored)),
    ]
    redacted = (replace(each, message=host._secrets.redact(each.message)) for each in findings)
    return list(dict.fromkeys(redacted))


def _check_config(config: Config, registry: Registry) -> Iterator[Finding]:
    if config.path:
        yield Finding("config", str(config.path), "ok", "loaded")
    else:
        yield Finding("config", "no file", "ok", "using the defaults")
    if unused := dict.fromkeys(re.sub(r"\[\d+\]", "[]", place) for place in config.unused):
        yield Finding("config", "keys that are not used", "note", ", ".join(unused))
    named = {*config.plugins.allow, *config.plugins.deny, *config.plugins.entries}
    if absent := sorted(named.difference(dict(discover(config, ())), config.harnesses)):
        yield Finding("config", "plugins that are not installed", "note", ", ".join(absent))
    for place, problem in config.unresolved.items():
        yield Finding("config", spell(place), "warning", problem)
    for name in sorted(config.harnesses.keys() - registry.harnesses - registry.unavailable.keys()):
        problem = "no plugin provides it; correct its id, or give it a kind"
        yield Finding("config", spell(("harnesses", name)), "warning", problem)


def _check_older_forms(config: Config, registry: Registry) -> Iterator[Finding]:
    for agent in config.agents.values():
        for warning in ignored_pins(agent, session_rule=config.runtime_selection == "session"):
            yield Finding("config", "ignored pin", "warning", warning)
    with suppress(HostError):  # A bad ref is reported with its agent's selection.
        renamed, kept = judge_legacy_refs(config, registry.providers)
        for old, new in renamed.items():
            remedy = f"run `harness-host doctor --fix` to make it {new}"
            yield Finding("config", old, "warning", f"a legacy ref; {remedy}")
        for old, reason in kept.items():
            problem = f"a legacy ref that still works, but {reason}; rewrite it by hand"
            yield Finding("config", old, "warning", problem)


async def _check_tools(preparer: Preparer) -> tuple[list[str], list[Finding]]:
    """The names of the tools of plugins and MCP servers, and how fetching them went."""
    warnings: list[str] = []
    try:
        with Waits(warnings.append).as_current():
            tools = await preparer.tools()
            names = list(await usable_names(list(tools.values())))
    except HostError as error:
        return [], [Finding("tools", "host tools", "error", error.message)]
    findings = [Finding("tools", "host tools", "ok", ", ".join(names))] if names else []
    return names, findings + [Finding("tools", "host tools", "warning", text) for text in warnings]
