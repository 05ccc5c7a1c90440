"""What an editor may choose for a session: its model, its access and its thinking."""

from contextlib import suppress
from typing import Any, get_args

from msgspec.structs import replace

from harness_host import Host, Options
from harness_host._spec import check_values, make_spec, narrow, resolve
from harness_host.selection._selector import Choice
from harness_host.store._records import Setup
from harness_protocol import Access, Thinking
from harness_protocol import _acp as acp
from harness_protocol.errors import HostError, InputError

_ACCESS = {
    "read-only": ("Read only", "The agent changes nothing without your approval"),
    "workspace-write": ("Write in the workspace", "The agent may change the project's files"),
    "full": ("Full access", "The agent may run any command"),
}
_MODELS_OWN = "default"


def turn_options(setup: Setup) -> Options:
    """The options of a session's turns. The host reads the stored model for itself."""
    return {"workspace": setup.workspace, "access": setup.access, "thinking": setup.thinking}


class Choices:
    """Lists the choices for a host's sessions, and checks them.

    Where nothing was chosen, the host's own option counts, and then the agent's setting.
    """

    def __init__(self, host: Host) -> None:
        self._host, self._flags = host, host._options
        self._agent = host.config.agent(self._flags.get("agent"))

    def describe(self, setup: Setup) -> acp.Setup:
        """The config options, and the access again as modes, for editors that know only those."""
        access = self.access(setup)
        levels = {id: acp.OptionValue(id, (), *words) for id, words in _ACCESS.items()}
        options = (
            _select("model", "model", *self._models(setup)),
            _select("access", "mode", access, levels),
            _select("thinking", "thought_level", *self._thinking(setup)),
        )
        modes = tuple(acp.Mode(id, *words) for id, words in _ACCESS.items())
        return acp.Setup(config_options=options, modes=acp.Modes(access, modes))

    def access(self, setup: Setup) -> Access:
        return setup.access or self._flags.get("access") or self._agent.access

    async def choose(self, key: str, setup: Setup, option: str, value: str) -> Setup:
        """The setup with one option changed. Raises a `HostError` if no turn could run with it."""
        if option not in ("model", "access", "thinking"):
            raise InputError(f"there is no option {option!r:.100}; use model, access or thinking")
        change: dict[str, Any] = {option: value}
        if change == {"thinking": _MODELS_OWN}:
            return replace(setup, thinking=None)
        check_values(change)
        setup = replace(setup, **change)
        if option == "thinking":  # A runtime takes the nearest level that it has.
            return setup
        recorded = (await self._host._open_store().session_state(key)).runtime
        try:
            choice = await self._start(self._choice(self._model(setup), recorded))
        except HostError:
            if option == "model":
                raise
            return setup  # The fault is the model's, which the editor may be about to change.
        await self._require_able(choice, setup)
        return replace(setup, model=choice.selection.model) if option == "model" else setup

    async def _start(self, choice: Choice) -> Choice:
        """Check the route, and learn the contract of a harness that states it only once started."""
        host = self._host
        if self._flags.get("credentials") is None:
            host._selector.authorize(choice.route)
        host.config.require_harness(choice.harness.id)
        await host._harnesses.open(choice.harness)
        await choice.harness.negotiate()
        return choice

    async def _require_able(self, choice: Choice, setup: Setup) -> None:
        """Raise what a turn would, if the runtime cannot keep to the access and the policy."""
        host = self._host
        spec, handlers = make_spec(narrow(self._flags, turn_options(setup)), prompt="any")
        settings = await resolve(host.config, spec, handlers, check_folders=False)
        policy = settings.agent.tool_policy
        tools = [tool.name for tool in settings.tools if not policy.refusal(tool.name)]
        host._preparer.require_contract(choice.harness, settings, tools)

    def _model(self, setup: Setup) -> str:
        return setup.model or self._flags.get("model") or self._agent.model

    def _choice(self, model: str, recorded: str | None = None) -> Choice:
        runtime = self._flags.get("runtime")
        return self._host._selector.select(
            model, agent=self._agent, runtime=runtime, recorded=recorded
        )

    def _models(self, setup: Setup) -> tuple[str, dict[str, acp.OptionValue]]:
        """The session's model, and those of the config and the providers that have a runtime."""
        current, values = self._model(setup), {}
        with suppress(HostError):
            current = self._choice(current).selection.model  # It may have been an alias.
        for ref in (self._model(Setup()), *self._host._selector.model_refs(), current):
            with suppress(HostError):
                found = self._choice(ref).selection
                about = f"Runs on {found.runtime}"
                values[found.model] = acp.OptionValue(found.model, (), found.model, about)
        values.setdefault(current, acp.OptionValue(current, (), current, "No runtime can run it"))
        return current, values

    def _thinking(self, setup: Setup) -> tuple[str, dict[str, acp.OptionValue]]:
        configured = self._flags.get("thinking") or self._agent.thinking
        levels = get_args(Thinking) if configured else (_MODELS_OWN, *get_args(Thinking))
        values = {level: acp.OptionValue(level, (), level.capitalize()) for level in levels}
        return setup.thinking or configured or _MODELS_OWN, values


def _select(
    id: str, category: str, current: str, values: dict[str, acp.OptionValue]
) -> acp.ConfigOption:
    options = tuple(values.values())
    return acp.ConfigOption(id, category, current, options, name=id.capitalize(), type="select")
