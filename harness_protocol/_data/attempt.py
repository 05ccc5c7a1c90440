"""What the host hands a harness: one prepared attempt, as plain data."""

from typing import Any, Literal

from harness_protocol._data.content import Entry, Media, ToolSpec
from harness_protocol._data.record import Record

Access = Literal["read-only", "workspace-write", "full"]
Thinking = Literal["off", "minimal", "low", "medium", "high", "xhigh", "max"]

ACCESS_LEVELS: tuple[Access, ...] = ("read-only", "workspace-write", "full")
NATIVE_TOOLS = ("exec", "apply_patch", "read", "web_search")


class Route(Record, frozen=True, kw_only=True):
    """Who serves a model, and how.

    `model` is the bare id, without the provider. An `api` or `base_url` of None means the
    provider's default. `api_key` is the config's key for this route. It is set on an attempt, never
    during selection.
    """

    provider: str
    model: str
    api: str | None = None
    base_url: str | None = None
    api_key: str | None = None
    headers: dict[str, str] = {}
    params: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Route({self.ref!r}, api={self.api!r})"  # The other fields can hold secrets.

    @property
    def ref(self) -> str:
        return f"{self.provider}/{self.model}"


class Binding(Record, frozen=True):
    """A session's link to a native thread. `data` is the harness's own, and holds no secret.

    Two child processes can have the same thread loaded, and the one with the older copy would fork
    the conversation. So the host sets `revision` to the id of the last attempt that used the
    binding. A child's copy is up to date only if that child ran that attempt.
    """

    thread: str
    data: dict[str, Any] = {}
    revision: str = ""


class Branch(Record, frozen=True):
    """The point in a native thread from which a forked or a rewound conversation goes on.

    `binding` is the one that the harness gave at the end of that turn, so its `data` can mark the
    point. The thread belongs to `session`, and may have had more turns since, or be gone.
    """

    session: str
    binding: Binding


class RepairPolicy(Record, frozen=True, kw_only=True):
    """What one model API demands of a replayed transcript."""

    call_ids: Literal["kept", "alphanumeric", "nine-alphanumerics"] = "kept"
    user_first: bool = False
    merge_adjacent: bool = False


class RuntimePlan(Record, frozen=True, kw_only=True):
    """The host's decisions behind an attempt. They are already applied to its tools and history."""

    provider: str
    model: str
    harness: str
    context_tokens: int
    schema_dialect: Literal["plain", "openai", "gemini"] = "plain"
    repair: RepairPolicy = RepairPolicy()
    silent_token: str = "NO_REPLY"
    diagnostics: tuple[str, ...] = ()


class Continuation(Record, frozen=True, kw_only=True):
    """What the model has yet to hear of a turn that was parked, and now goes on.

    `results` are the tool calls that were open when the turn's last attempt was stopped, each with
    the result that it has now. `prompt` is the rest of the news, and is often empty.
    """

    results: tuple[Entry, ...] = ()
    prompt: str = ""


class Attempt(Record, frozen=True, kw_only=True):
    """One try of one user message, on one model and one runtime.

    `session` is None for a one-off turn, whose thread is never used again. `missed` holds the
    entries that the bound thread has not seen, or the whole history if there is no binding; it
    stays empty when the contract leaves history to the host. With `check_tools`, every native tool
    call must pass `HostLink.check_tool` first. `denied_tools` are the native tools that would never
    pass that check. `traced` says that the host records a trace of the turn, and so has a use for
    `ModelCall` events.

    An attempt with a `continuation` goes on with a turn that was parked. The user's message is
    already in the thread and in the history, and `prompt` tells the model all that has happened
    since. A harness that can give its model a tool's result may send the continuation instead.

    The fields from `project_instructions` on leave their defaults only if the contract's field of
    the same name is true. Paths are absolute. A `network` of None is the runtime's own default.
    `env` is for the agent's commands in this attempt. The prompt already names each of the `files`
    by its path, and a harness adds their content where its model's API takes that type. The agent
    must be able to read the `readable` folders, which hold those files and the skills. The host
    enforces `max_tokens` and `max_tool_calls`, which are what is left of the turn's budget. With
    `credentials`, the route's key belongs to this turn's caller, and no other login may be used.

    An attempt with a `branch` has no `binding`. The harness starts a thread that ends where the
    branch says, and leaves another session's thread as it is. If it cannot, it rebuilds one.
    `missed` then holds the whole history, which only a rebuilt thread needs.
    """

    id: str
    prompt: str
    route: Route
    plan: RuntimePlan
    workspace: str
    access: Access = "read-only"
    session: str | None = None
    images: tuple[Media, ...] = ()
    instructions: str = ""
    thinking: Thinking | None = None
    output_schema: dict[str, Any] | None = None
    tools: tuple[ToolSpec, ...] = ()
    check_tools: bool = False
    denied_tools: tuple[str, ...] = ()
    binding: Binding | None = None
    missed: tuple[Entry, ...] = ()
    traced: bool = False
    continuation: Continuation | None = None
    project_instructions: bool = True
    os_sandbox: bool = False
    network: bool | None = None
    writable: tuple[str, ...] = ()
    env: dict[str, str] = {}
    skills: tuple[str, ...] = ()
    files: tuple[Media, ...] = ()
    readable: tuple[str, ...] = ()
    max_tokens: int | None = None
    max_tool_calls: int | None = None
    credentials: bool = False
    branch: Branch | None = None
