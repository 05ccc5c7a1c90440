"""What an agent lets its client choose, such as the model."""

from collections.abc import Iterable

from harness_protocol import Record, Route
from harness_protocol._acp import ConfigOption, Models, Modes
from harness_protocol.errors import SelectionError

_MOST_LISTED = 20


class Choice(Record, frozen=True):
    """One setting that the agent offers, with its possible values and its current one.

    `option` is the id of the config option, or None if the setting has a method of its own.
    """

    option: str | None
    values: tuple[str, ...]
    current: str | None = None


def from_options(options: Iterable[ConfigOption], category: str) -> Choice | None:
    for option in options:
        if (option.category or option.id) == category and option.options:
            listed = (each.value for item in option.options for each in item.options or [item])
            return _choice(option.id, listed, option.current_value)
    return None


def from_models(models: Models | None) -> Choice | None:
    if models is None or not models.available_models:
        return None
    return _choice(None, (m.model_id for m in models.available_models), models.current_model_id)


def from_modes(modes: Modes | None) -> Choice | None:
    if modes is None or not modes.available_modes:
        return None
    return _choice(None, (mode.id for mode in modes.available_modes), modes.current_mode_id)


def _choice(option: str | None, listed: Iterable[str | None], current: str | None) -> Choice:
    # A model that was named on the command line can be current without being listed.
    return Choice(option, tuple(dict.fromkeys(filter(None, [*listed, current]))), current)


def find_model(choice: Choice, route: Route, agent: str) -> str:
    """The agent's id for the route's model: the ref, the bare id, or the one ref that ends so."""
    for value in (route.ref, route.model):
        if value in choice.values:
            return value
    namesakes = [value for value in choice.values if value.partition("/")[2] == route.model]
    if len(namesakes) == 1:
        return namesakes[0]
    offered = namesakes or choice.values
    more = ", ..." if len(offered) > _MOST_LISTED else ""
    raise SelectionError(
        f"{agent} has {'more than one' if namesakes else 'no'} model {route.model}; write "
        f"{route.provider}/ and then one of: {', '.join(offered[:_MOST_LISTED])}{more}"
    )
