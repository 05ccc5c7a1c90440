"""What a turn is asked to do: from the caller's options, to a spec, to checked settings.

`Options` are keywords, given to a host, a session or a turn. `make_spec` turns them into a
`TurnSpec`, which is plain data. When the turn runs, `resolve` checks the spec and fills its gaps
from the config.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any, Literal, TypedDict, cast, get_args

from msgspec import Struct
from msgspec.structs import asdict, replace

from harness_host._features import (
    FOLDER_LISTS,
    Features,
    check_features,
    find_folders,
    find_workspace,
    resolve_features,
)
from harness_host._handlers import Approve, Ask, Credentials, Handlers
from harness_host._media import load_media
from harness_host.config import Agent, Config
from harness_host.config._agents import Paths
from harness_host.selection._selector import Selector
from harness_protocol import ACCESS_LEVELS, Access, Media, Record, Thinking, Tool, run_in_thread
from harness_protocol.errors import ConfigError, HostError, InputError

if TYPE_CHECKING:
    from harness_host.store._interface import SessionStore
    from harness_host.tools._output import OutputSchema

IfBusy = Literal["queue", "steer", "reject"]
TurnKind = Literal["prompt", "compact"]

DEFAULT_TIMEOUT_SECONDS = 3600
DEFAULT_CONTEXT_TOKENS = 128_000
MAX_PROMPT_CHARACTERS = 4 << 20

_TEXTS = ("agent", "channel", "model", "runtime", "instructions", "idempotency_key")
_CHOICES = {"access": ACCESS_LEVELS, "thinking": get_args(Thinking), "if_busy": get_args(IfBusy)}


class Options(TypedDict, total=False):
    """The options of a host, a session or a turn. Passing None is the same as leaving one out."""

    agent: str | None
    channel: str | None
    model: str | None
    runtime: str | None
    workspace: str | os.PathLike[str] | None
    access: Access | None
    instructions: str | None
    thinking: Thinking | None
    timeout: float | None
    approve: Approve | None
    ask: Ask | None
    tools: Iterable[Tool] | None
    project_instructions: bool | None
    os_sandbox: bool | None
    network: bool | None
    writable: Sequence[str | os.PathLike[str]] | None
    env: Mapping[str, str] | None
    skills: Sequence[str | os.PathLike[str]] | None
    max_tokens: int | None
    max_tool_calls: int | None
    credentials: Credentials | None


class TurnOptions(Options, total=False):
    """The options of a turn. `output` is a type or a JSON Schema."""

    images: Sequence[Media | str | os.PathLike[str]] | None
    files: Sequence[Media | str | os.PathLike[str]] | None
    output: type | Mapping[str, Any] | bool | None
    if_busy: IfBusy | None
    idempotency_key: str | None


class RemoteLimits(Record, frozen=True, kw_only=True):
    """The limits that a remote caller has asked for. Each counts only if it is the lowest."""

    timeout: float | None = None
    max_tokens: int | None = None
    max_tool_calls: int | None = None


class TurnSpec(Record, frozen=True, kw_only=True):
    """A request for one turn, as plain data. Its values have not been checked yet.

    A turn of kind `prompt` sends a user's message. One of kind `compact` has no prompt, and asks
    the runtime to shorten the session's history. A turn with no `session` is a one-off, of which
    nothing is stored. An option that is None is left to the config.

    `default_model` is the model that was given to the host. It is apart from `model` because a
    model that is stored with the session outranks the first, but not the second.

    A submitted turn is stored with the paths that its own machine resolved. If it may run on the
    far side of a launcher, `written` keeps those that it was given as they were written.

    `remote` is set if a remote caller submitted the turn. Its worker then confines it.
    """

    kind: TurnKind = "prompt"
    session: str | None = None
    prompt: str = ""
    images: tuple[Media | str, ...] = ()
    files: tuple[Media | str, ...] = ()
    agent: str | None = None
    channel: str | None = None
    model: str | None = None
    default_model: str | None = None
    runtime: str | None = None
    workspace: str | None = None
    access: Access | None = None
    instructions: str | None = None
    thinking: Thinking | None = None
    timeout: float | None = None
    output_schema: dict[str, Any] | None = None
    if_busy: IfBusy | None = None
    idempotency_key: str | None = None
    project_instructions: bool | None = None
    os_sandbox: bool | None = None
    network: bool | None = None
    writable: tuple[str, ...] | None = None
    env: dict[str, str] | None = None
    skills: tuple[str, ...] | None = None
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    written: Paths | None = None
    remote: RemoteLimits | None = None


class TurnSettings(Struct, frozen=True, kw_only=True):
    """What a turn runs with: its spec, checked, with the agent's settings filling the gaps.

    Its paths are those of this machine. `launched` are the runtimes that have a launcher, and
    those are given the `written` paths instead.
    """

    spec: TurnSpec
    agent: Agent
    workspace: str
    access: Access
    instructions: str
    thinking: Thinking | None
    timeout: float
    context_tokens: int
    images: tuple[Media, ...]
    files: tuple[Media, ...]
    tools: tuple[Tool, ...]
    output: "OutputSchema | None"
    features: Features
    credentials: Credentials | None
    written: Paths = Paths()
    launched: frozenset[str] = frozenset()

    def on(self, runtime: str | None) -> "TurnSettings":
        """The settings with the paths that this runtime is to be given."""
        return self.at(self.written) if runtime in self.launched else self

    def at(self, paths: Paths) -> "TurnSettings":
        env = {**self.features.env, **paths.env}
        features = replace(self.features, writable=paths.writable, skills=paths.skills, env=env)
        return replace(self, workspace=paths.workspace or os.curdir, features=features)

    def require_folders(self) -> None:
        """Raise `InputError` if this machine lacks the workspace or another of the folders."""
        find_folders(self.features)
        find_workspace(self.workspace)

    @property
    def media(self) -> tuple[Media, ...]:
        """All that is attached to the user's message."""
        return (*self.images, *self.files)


def narrow(wider: Options, given: Mapping[str, Any], *, turn: bool = False) -> TurnOptions:
    """Lay the `given` options over `wider` ones: a given value wins. Tools and `env` add up.

    An unknown name is a `TypeError`, as for any keyword. `turn` also allows a turn's own options.
    """
    known = (TurnOptions if turn else Options).__optional_keys__
    if unknown := given.keys() - known:
        raise TypeError(f"unknown option {min(unknown)}; there are {', '.join(sorted(known))}")
    merged = {**wider, **{name: value for name, value in given.items() if value is not None}}
    if given.get("access") == "read-only" and given.get("writable") is None:
        merged.pop("writable", None)  # The narrower choice outranks the wider one's folders.
    if given.get("tools") is not None:
        tools = by_name(wider.get("tools") or ()) | by_name(given["tools"])
        merged["tools"] = tuple(tools.values())
    if isinstance(env := given.get("env"), Mapping):  # A copy, which the caller cannot change.
        below = wider.get("env")
        merged["env"] = {**(below if isinstance(below, Mapping) else {}), **env}
    return cast(TurnOptions, merged)


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    """Index tools by name. Raises `ConfigError` if one is not a tool, or two share a name."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            raise ConfigError(f"{tool!r} is not a tool; put @tool above its definition")
        if named.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"two tools are called {tool.name}; rename one")
    return named


def make_spec(options: TurnOptions, **fields: Any) -> tuple[TurnSpec, Handlers]:
    """Split a turn's options into data and code. `fields` are the spec's other fields.

    A value of an unexpected type is passed on as it is. `resolve` judges it inside the turn, so
    that a refusal ends the turn with a result.
    """
    data: dict[str, Any] = {**options, **fields}
    output = data.pop("output", None)
    if output is True:  # The schema that everything matches.
        output = {}
    if isinstance(output, Mapping):
        data["output_schema"], output = dict(output), None
    handlers = Handlers(
        tools=data.pop("tools", ()),
        approve=data.pop("approve", None),
        ask=data.pop("ask", None),
        credentials=data.pop("credentials", None),
        output_type=output,
    )
    for name in ("images", "files", *FOLDER_LISTS):
        if isinstance(paths := data.get(name), list | tuple):
            data[name] = tuple(map(_plain_path, paths))
    data["workspace"] = _plain_path(data.get("workspace"))
    if data.get("prompt") is None:
        data["prompt"] = ""
    return TurnSpec(**data), handlers


async def resolve(
    config: Config, spec: TurnSpec, handlers: Handlers, *, check_folders: bool = True
) -> TurnSettings:
    """Check a spec, before anything runs or is stored. Raises `InputError` or `ConfigError`.

    Without `check_folders`, the workspace, `writable` and `skills` need not exist here. Nor need
    they if any runtime has a launcher: `check_folders_if_here` then does that check.
    """
    check_values(options := asdict(spec))
    if not (handlers.credentials is None or callable(handlers.credentials)):
        raise InputError("credentials must be a function from a TurnContext to that turn's key")
    if spec.idempotency_key is not None and spec.session is None:
        raise InputError("an idempotency_key needs a session, since a one-off turn is not stored")
    agent = config.agent(spec.agent)
    access = spec.access or agent.access
    launched = launched_ids(config)
    check = check_folders and not launched
    features = find_folders(resolve_features(options, agent, access), check=check)
    images, files = await load_media(spec.images or (), spec.files or ())
    if spec.kind == "prompt":
        check_prompt(spec.prompt, has_media=bool(images or files))
    output = None
    wanted = handlers.output_type if spec.output_schema is None else spec.output_schema
    if wanted is not None:
        from harness_host.tools._output import OutputSchema  # Most turns want plain text.

        if spec.output_schema is None:
            output = OutputSchema(wanted)
        else:  # Checking a big schema takes seconds.
            output = await run_in_thread(OutputSchema, wanted, abandon_on_cancel=True)
    timeout = agent.timeout if spec.timeout is None else spec.timeout
    return TurnSettings(
        spec=spec,
        agent=agent,
        workspace=find_workspace(spec.workspace or agent.workspace, check=check),
        access=access,
        instructions=agent.instructions if spec.instructions is None else spec.instructions,
        thinking=spec.thinking or agent.thinking,
        timeout=DEFAULT_TIMEOUT_SECONDS if timeout is None else timeout,
        context_tokens=agent.context_tokens or DEFAULT_CONTEXT_TOKENS,
        images=images,
        files=files,
        tools=handlers.tools,
        output=output,
        features=features,
        credentials=handlers.credentials,
        written=_as_written(spec, agent.written, access),
        launched=launched,
    )


async def check_folders_if_here(
    settings: TurnSettings, config: Config, selector: Selector, store: "SessionStore"
) -> None:
    """Raise `InputError` for a missing folder, unless the turn would begin behind a launcher."""
    try:
        if settings.launched:
            settings.require_folders()
    except InputError:
        runtime = await _first_runtime(config, selector, store, settings.spec)
        if runtime is not None and runtime not in settings.launched:
            raise


async def is_launched(
    config: Config, selector: Selector, store: "SessionStore", spec: TurnSpec
) -> bool:
    """Whether the runtime that the turn would try first has a launcher."""
    launched = launched_ids(config)
    return bool(launched) and await _first_runtime(config, selector, store, spec) in launched


async def _first_runtime(
    config: Config, selector: Selector, store: "SessionStore", spec: TurnSpec
) -> str | None:
    """None if there is none. The turn reports why when it runs."""
    chosen = recorded = None
    if spec.session is not None:
        state = await store.session_state(spec.session)
        chosen, recorded = state.chosen_model, state.runtime
    try:
        agent = config.agent(spec.agent)
        model = spec.model or chosen or spec.default_model or agent.model
        choice = selector.select(model, agent=agent, runtime=spec.runtime, recorded=recorded)
    except HostError:
        return None
    return choice.harness.id


def launched_ids(config: Config) -> frozenset[str]:
    """The ids of the runtimes that have a launcher."""
    return frozenset(id for id, settings in config.harnesses.items() if settings.launcher)


def _as_written(spec: TurnSpec, agents: Paths, access: Access) -> Paths:
    given = spec.written or Paths()
    workspace = given.workspace or spec.workspace or agents.workspace
    writable = given.writable or (agents.writable if spec.writable is None else spec.writable)
    skills = given.skills or (agents.skills if spec.skills is None else spec.skills)
    return Paths(
        workspace=workspace and os.fspath(workspace),
        writable=() if access == "read-only" else tuple(map(os.fspath, writable)),
        skills=tuple(map(os.fspath, skills)),
        env={name: value for name, value in agents.env.items() if name not in (spec.env or {})},
    )


def check_values(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for a value that no runtime could use."""
    options = {name: value for name, value in options.items() if value is not None}
    for name, choices in _CHOICES.items():
        if name in options and options[name] not in choices:
            raise InputError(f"{name} is {options[name]!r}; use one of {', '.join(choices)}")
    for name in _TEXTS:
        if name in options:
            check_text(options[name], name)
    for name in ("model", "runtime", "workspace", "idempotency_key"):
        # An unset shell variable gives an empty string. Using the default would hide the mistake.
        if options.get(name) == "":
            raise InputError(f"{name} is empty; give one, or leave it out")
    timeout = options.get("timeout", 0)
    if not (isinstance(timeout, int | float) and timeout >= 0):
        raise InputError(f"timeout is {timeout!r}; give a number of seconds, or 0 for none")
    check_features(options)


def check_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise InputError(f"{what} must be a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{what} is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None


def check_prompt(prompt: str, *, has_media: bool = False) -> None:
    check_text(prompt, "the prompt")
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"the prompt is over the limit of {MAX_PROMPT_CHARACTERS:,} characters; "
            "put the text in a file of the workspace instead"
        )
    if not prompt.strip() and not has_media:
        raise InputError("the prompt is empty")


def _plain_path(value: object) -> object:
    return str(value) if isinstance(value, PurePath) else value
