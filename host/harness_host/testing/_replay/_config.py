"""The config of a replay. It takes only names and numbers from the recording."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness_host.config import load_config
from harness_host.plugins._registry import Registry
from harness_host.telemetry._notes import AttemptBegan
from harness_host.testing._replay._file import Row, Step, attempts_in
from harness_host.testing._replay._script import read_head
from harness_protocol import Plugin
from harness_protocol.errors import InputError
from harness_protocol.transport import ReplayRules

Json = dict[str, Any]

SERVER = "replay.invalid"
"""The host in every route's URL. No such name can be resolved, and none is looked up."""

_KINDS = ("acp", "stdio")
# A recorded probe is played when the adapter sends its own, so it should not wait long.
_PROBE_SECONDS = 0.5


class ReplayConfig:
    """Builds the config. The user's own is not read, and only bundled and given plugins load."""

    def __init__(self, path: Path, steps: list[Step], plugins: Sequence[Plugin]) -> None:
        self._path, self._plugins = path, plugins
        installed = load_config({}).installed_plugins
        foreign = {each.point.name for each in installed if not each.bundled}
        self._denied = sorted(foreign - {plugin.id for plugin in plugins})
        self.lines: dict[str, int] = {}
        """The first line of each runtime."""
        self.kinds: dict[str, str] = {}
        self.rules: dict[str, ReplayRules] = {}
        self._aliases: dict[str, tuple[str, ...]] = {}
        self._find_runtimes(steps)

    def is_called(self, id: str, name: str) -> bool:
        return name.strip().lower() in (id, "auto", *self._aliases.get(id, ()))

    def build(self, turns: Iterable[Sequence[AttemptBegan]], program: Path, home: Path) -> Json:
        """Each turn is an agent, named by `agent_of`. `program` only has to be found."""
        providers: Json = {}
        agents: Json = {}
        harnesses: Json = {}
        entries: Json = {}
        for number, attempts in enumerate(turns):
            agents[agent_of(number)] = _agent(attempts)
            for attempt in attempts:
                endpoint = {"baseUrl": f"http://{SERVER}", "apiKey": "replay", "models": []}
                models = providers.setdefault(attempt.provider, endpoint)["models"]
                if (model := {"id": attempt.model, "api": attempt.api}) not in models:
                    models.append(model)
                entries[attempt.harness] = {"config": attempt.limits}
                harnesses[attempt.harness] = {
                    "kind": self.kinds.get(attempt.harness),
                    "command": [str(program)],
                    "env": {"HOME": str(home)},
                    "asksFirst": attempt.asks_first,
                    "probeSeconds": _PROBE_SECONDS,
                }
        return {
            "models": {"providers": providers},
            "agents": {"entries": agents},
            "harnesses": harnesses,
            "plugins": {"deny": self._denied, "entries": entries},
        }

    def require_plain(self, attempt: AttemptBegan, line: int) -> None:
        """Refuse a name that the config would expand, and so take from this machine."""
        for name in (attempt.provider, attempt.model, attempt.api or "", *attempt.limits):
            if "$" in name:
                raise InputError(f"{self._path}:{line}: {name!r:.100} cannot be a name in a config")

    def _find_runtimes(self, steps: list[Step]) -> None:
        greetings: dict[str, object] = {}
        for step in steps:
            if isinstance(step, Row):
                self.lines.setdefault(step.harness, step.line)
                if step.sender == "host":
                    greetings.setdefault(step.harness, step.message)
        noted = {}
        for attempt, line in attempts_in(steps):
            self.lines.setdefault(attempt.harness, line)
            noted[attempt.harness] = attempt.kind
        kinds = dict.fromkeys((*_KINDS, *(kind for kind in noted.values() if kind)))
        named, by_kind = (
            self._rules_of({}),
            self._rules_of({f"a {k}": k for k in kinds if "$" not in k}),
        )
        for id, line in self.lines.items():
            kind = noted.get(id)
            if id not in noted and id not in named:
                kind = next(
                    (k for k in _KINDS if _greets(by_kind[f"a {k}"], greetings.get(id))), None
                )
            if (rules := by_kind.get(f"a {kind}") if kind else named.get(id)) is None:
                raise InputError(
                    f"{self._path}:{line}: runtime {id} cannot be replayed, since no plugin here "
                    "has replay rules for it"
                )
            self.rules[id] = rules
            self.kinds |= {id: kind} if kind else {}

    def _rules_of(self, kinds: Mapping[str, str]) -> dict[str, ReplayRules]:
        """The rules of each harness that has some, given harnesses with these ids and kinds."""
        harnesses = {id: {"kind": kind, "command": [os.devnull]} for id, kind in kinds.items()}
        config = load_config({"harnesses": harnesses, "plugins": {"deny": self._denied}})
        registered = Registry(config, self._plugins).harnesses
        self._aliases |= {id: harness.aliases for id, harness in registered.items()}
        wanted = {*kinds, *self.lines}
        return {
            id: harness.replay_rules()
            for id, harness in registered.items()
            if id in wanted and hasattr(harness, "replay_rules")
        }


def agent_of(turn_number: int) -> str:
    return f"turn-{turn_number + 1}"


def _agent(attempts: Sequence[AttemptBegan]) -> Json:
    pins = {attempt.ref: {"agentRuntime": {"id": attempt.harness}} for attempt in attempts}
    primary, *fallbacks = pins
    return {
        "model": {"primary": primary, "fallbacks": fallbacks},
        "models": pins,
        "contextTokens": attempts[0].context_tokens,
    }


def _greets(rules: ReplayRules, message: object) -> bool:
    return rules.is_greeting(read_head(rules, message))
