"""The types of the request fields that the fake reads. Like Codex, it ignores other fields."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from harness_codex.testing._steps import Json
from harness_codex.testing._wire import Refusal

_Sandbox = Literal["read-only", "workspace-write", "danger-full-access"]
_GoalStatus = Literal["active", "paused", "blocked", "usageLimited", "budgetLimited", "complete"]


class _Part(Struct):
    type: str
    text: str = ""


class _Item(Struct):
    type: str
    content: list[_Part] | None = None


class _ToolOutput(Struct):
    name: str
    output: str | list[_Part]


class _Tool(Struct):
    name: str
    tools: list["_Tool"] = []


class _Mode(Struct):
    settings: Json


class _Capabilities(Struct, rename="camel"):
    opt_out_notification_methods: list[str] | None = None


class _Params(Struct, rename="camel"):
    """A field has the same type in every method that takes it, but for those of `_ListParams`."""

    client_info: Json = {}
    capabilities: _Capabilities | None = None
    type: str = ""
    login_id: str = ""
    thread_id: str = ""
    name: str = ""
    cwd: str | None = None
    cwds: list[str] | None = None
    model: str | None = None
    model_provider: str | None = None
    developer_instructions: str | None = None
    config: Json | None = None
    sandbox: _Sandbox | None = None
    sandbox_policy: _Part | None = None
    permissions: str | None = None
    collaboration_mode: _Mode | None = None
    dynamic_tools: list[_Tool] | None = None
    input: list[_Part] = []
    items: list[_Item] = []
    tool_output: _ToolOutput | None = None
    objective: str | None = None
    status: _GoalStatus | None = None
    token_budget: Annotated[int, Meta(gt=0)] | None = None
    cursor: str | None = None
    limit: Annotated[int, Meta(ge=0)] | None = None
    sort_direction: Literal["asc", "desc"] | None = None


class _ListParams(_Params):
    cwd: str | list[str] | None = None  # type: ignore[assignment]
    archived: bool | None = None
    search_term: str | None = None
    model_providers: list[str] | None = None
    source_kinds: list[str] | None = None
    excluded_thread_ids: list[str] | None = None
    sort_key: Literal["created_at", "updated_at", "recency_at", "section_position"] | None = None


def check_params(method: str, params: Any) -> None:
    """Raise `Refusal` if a field has the wrong type."""
    try:
        msgspec.convert(params, _ListParams if method == "thread/list" else _Params)
    except msgspec.ValidationError as error:
        raise Refusal(f"Invalid request: {error}") from None
