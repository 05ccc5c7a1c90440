"""What a model was asked, in terms that are the same for every API."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from harness_host.testing import _code_mode

Json = dict[str, Any]

_APIS = {
    "/responses": "openai-responses",
    "/chat/completions": "openai-completions",
    "/messages": "anthropic-messages",
    ":streamGenerateContent": "gemini",
    ":generateContent": "gemini",
}
_ROLES = {"developer": "system", "model": "assistant"}
# Runtimes send their own notes as user messages with these tags. We count them as system messages.
_NOTES = (
    "<system-reminder>",
    "<environment_context>",
    "<session_context>",
    "<subagent_notification>",
    "<tool_images",
)
_WITHDRAWN = "The following tools are no longer available"


class Message(NamedTuple):
    """One piece of a conversation.

    `role` is `system`, `user` or `assistant`; or `call` with a tool's name, `tool` with its
    result, or `image` with a URL.
    """

    role: str
    text: str


class OfferedTool(NamedTuple):
    name: str
    schema: Json
    namespace: str | None
    in_script: bool = False  # The model can call it only from a script.


@dataclass(frozen=True)
class ModelRequest:
    """One HTTP request to the scripted model, with properties that read any API's body.

    The names of `headers` are in lower case.
    """

    path: str
    headers: dict[str, str] = field(repr=False)
    body: Json = field(repr=False)

    @property
    def api(self) -> str | None:
        path = self.path.partition("?")[0]
        found = (api for end, api in _APIS.items() if path.endswith(end))
        return next(found, None) if self.body else None  # A WebSocket upgrade has no body.

    @property
    def model(self) -> str:
        return str(self.body.get("model") or self.path.rpartition("/")[2].partition(":")[0])

    @property
    def streams(self) -> bool:
        return bool(self.body.get("stream")) or ":streamGenerateContent" in self.path

    @cached_property
    def messages(self) -> list[Message]:
        """The whole conversation, in order."""
        preamble = ("instructions", "system", "systemInstruction")
        return [
            *(message for key in preamble for message in _read(self.body.get(key), "system")),
            *(m for key in ("input", "messages", "contents") for m in _read(self.body.get(key))),
        ]

    @property
    def instructions(self) -> str:
        """Every system and developer message, joined."""
        return "\n\n".join(self._said_by("system"))

    @property
    def texts(self) -> list[str]:
        """What the user and the assistant have said, in order."""
        return self._said_by("user", "assistant")

    @property
    def prompt(self) -> str:
        """What the user said last."""
        return "".join(self._said_by("user")[-1:])

    @property
    def images(self) -> list[str]:
        return self._said_by("image")

    @property
    def tool_results(self) -> list[str]:
        return self._said_by("tool")

    @property
    def tools(self) -> dict[str, Json]:
        """The tools on offer: each name, as the model sees it, with its JSON Schema.

        For a model that calls tools from a script, these are the tools that its script can call.
        """
        tools = offered_tools(self)
        wrappers = (_code_mode.SCRIPT_TOOL, _code_mode.WAIT_TOOL) if uses_scripts(tools) else ()
        return {name: tool.schema for name, tool in tools.items() if name not in wrappers}

    def _said_by(self, *roles: str) -> list[str]:
        return [text for role, text in self.messages if role in roles]


def offered_tools(request: ModelRequest) -> dict[str, OfferedTool]:
    """The tools by name. Codex also offers and withdraws some inside the conversation."""
    tools = _by_name(request.body.get("tools") or ())
    for item in request.body.get("input") or ():
        match item:
            case {"type": "additional_tools", "tools": list(entries)}:
                added = _by_name(entries)
                if uses_scripts(added):  # The new declarations replace all the earlier ones.
                    tools = {name: tool for name, tool in tools.items() if not tool.in_script}
                tools |= added
            case {"role": "developer", "content": [{"text": str(text)}]}:
                for line in text.splitlines()[1:] if text.startswith(_WITHDRAWN) else ():
                    tools.pop(line.rpartition(".")[2], None)
    return tools


def uses_scripts(tools: dict[str, OfferedTool]) -> bool:
    """Whether the model has Codex's `exec`, which takes a script and so has no schema."""
    return _code_mode.SCRIPT_TOOL in tools and not tools[_code_mode.SCRIPT_TOOL].schema


def _by_name(entries: Iterable[Json]) -> dict[str, OfferedTool]:
    """A user's tool, such as `send_message`, wins over one of Codex's in a namespace."""
    listed = list(_listed(entries))
    return {tool.name: tool for tool in (*listed, *(tool for tool in listed if tool.in_script))}


def _listed(entries: Iterable[Json]) -> Iterator[OfferedTool]:
    for entry in entries:
        namespace = entry["name"] if entry.get("type") == "namespace" else None
        group = entry.get("tools") or entry.get("functionDeclarations")
        for tool in group or [entry.get("function", entry)]:
            schemas = (tool.get(k) for k in ("parameters", "input_schema", "parametersJsonSchema"))
            name = tool.get("name") or tool.get("type", "")
            yield OfferedTool(name, next(filter(None, schemas), {}), namespace)
            if (tool.get("type"), name) == ("custom", _code_mode.SCRIPT_TOOL):
                for declared in _code_mode.declared_tools(tool.get("description", "")):
                    yield OfferedTool(*declared, None, in_script=True)


def _read(node: Any, role: str = "user") -> Iterator[Message]:
    """Yield the messages in any API's content. The APIs' shapes differ, but never conflict."""
    match node:
        case "":
            pass
        case str():
            is_note = role == "user" and node.lstrip().startswith(_NOTES)
            yield Message("system" if is_note else role, node)
        case list():
            for part in node:
                yield from _read(part, role)
        case {"type": "reasoning" | "thinking"} | {"thought": True}:
            pass
        case {"type": "custom_tool_call", "name": _code_mode.SCRIPT_TOOL, "input": script}:
            yield from (Message("call", name) for name in _code_mode.called_by(script))
        case {"type": "agent_message", "content": parts}:
            whole = "".join(part.get("text") or part.get("encrypted_content", "") for part in parts)
            if whole.startswith("Message Type: NEW_TASK"):  # This is a subagent's prompt.
                yield Message("user", whole.partition("Payload:\n")[2])
            else:
                yield Message("system", whole)
        case (
            {"type": "function_call" | "custom_tool_call" | "tool_use", "name": name}
            | {"function": {"name": name}}
            | {"functionCall": {"name": name}}
        ):
            yield Message("call", name)
        case (
            {"type": "function_call_output" | "custom_tool_call_output", "output": result}
            | {"type": "tool_result", "content": result}
            | {"role": "tool", "content": result}
        ):
            parts = list(_read(result, "tool"))
            text = "\n".join(part.text for part in parts if part.role == "tool")
            is_script = node.get("type") == "custom_tool_call_output"
            for one in _code_mode.split_results(text) if is_script else [text]:
                yield Message("tool", one)
            yield from (part for part in parts if part.role == "image")
        case {"functionResponse": {"response": response}}:
            yield Message("tool", str(response.get("output", json.dumps(response))))
        case {"image_url": {"url": url}} | {"image_url": url} | {"source": {"url": url}}:
            yield Message("image", url)
        case {"source": {"media_type": kind, "data": data}} | {
            "inlineData": {"mimeType": kind, "data": data}
        }:
            yield Message("image", f"data:{kind};base64,{data}")
        case dict():
            speaker = role if role == "system" else node.get("role", role)
            for key in ("text", "content", "parts", "tool_calls"):
                yield from _read(node.get(key), _ROLES.get(speaker, speaker))
