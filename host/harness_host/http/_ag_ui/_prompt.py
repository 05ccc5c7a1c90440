"""Making a turn's prompt and options of what a front end sent. This has no I/O."""

import binascii
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

import msgspec
from msgspec.structs import fields

from harness_host._spec import MAX_PROMPT_CHARACTERS
from harness_host.http._ag_ui._input import AgUiMessage, AgUiPart, RunAgentInput, convert
from harness_host.server._remote_messages import RemoteSubmitParams, refuse_fields
from harness_protocol import Media
from harness_protocol.errors import InputError

Warn = Callable[[str], None]

# `maxTokens` is left out, since assistant-ui sends it for the length of one reply.
_OPTIONS = ("agent", "model", "thinking", "outputSchema", "timeout", "maxToolCalls")
_MOST_EARLIER_CHARACTERS = 200_000
_OPEN = "<front_end>\nThis comes from the user's application, which does not show it to the user.\n"
_CLOSE = "\n</front_end>\n\n"


def options_of(run: RunAgentInput, warn: Warn) -> dict[str, Any]:
    """The options of a turn that are among the `forwardedProps`, under the library's names."""
    given = {} if run.forwarded_props is None else run.forwarded_props
    props = convert(given, dict[str, Any], "forwardedProps")
    refuse_fields(props)
    # CopilotKit adds a name of its own that begins with `__` to every run.
    if unused := [name for name in props if name not in _OPTIONS and not name.startswith("__")]:
        warn(f"of `forwardedProps`, the host reads {_listed(_OPTIONS)}, not {_listed(unused)}")
    if run.tools:
        names = _listed([tool.name for tool in run.tools])
        warn(f"the model is not offered the front end's tools {names}; give them to the worker")
    options = {name: props[name] for name in _OPTIONS if name in props}
    params = convert({"session": "", "prompt": "", **options}, RemoteSubmitParams, "forwardedProps")
    return {
        each.name: getattr(params, each.name)
        for each in fields(params)
        if each.encode_name in options
    }


def attachments_of(
    run: RunAgentInput, messages: Sequence[AgUiMessage], warn: Warn
) -> tuple[Media, ...]:
    """The images and files of some user messages. One that cannot be read is an `InputError`.

    A refused message stays in the front end's history. So that it cannot block its thread for ever,
    such an attachment of any message but the last is left out.
    """
    found = []
    for message in messages:
        for number, part in enumerate(message.parts):
            try:
                found += [] if part.type == "text" else [_media_of(part)]
            except ValueError as error:
                problem = f"`messages[{run.messages.index(message)}].content[{number}]` {error}"
                if message is messages[-1]:
                    raise InputError(problem) from None
                warn(f"{problem}; it is left out")
    return tuple(found)


def prompt_of(
    run: RunAgentInput,
    new: Sequence[AgUiMessage],
    earlier: Sequence[AgUiMessage],
    warn: Warn,
    *,
    has_media: bool,
) -> str:
    """The `new` messages, after all else that the model should know, such as the `earlier` ones."""
    text = "\n\n".join(message.text for message in new if message.text)
    if not (text.strip() or has_media):
        raise InputError(f"`messages[{run.messages.index(new[-1])}].content` is empty")
    if len(prompt := _preface(run, earlier, warn) + text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            "the new `messages`, with `context` and `state`, are over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,} characters"
        )
    return prompt


def _preface(run: RunAgentInput, earlier: Sequence[AgUiMessage], warn: Warn) -> str:
    told = [m.text for m in run.messages if m.role in ("system", "developer") and m.text]
    told += (f"{context.description}:\n{context.value}" for context in run.context or ())
    if run.state not in (None, {}, [], ""):
        told.append(f"The application's state:\n{msgspec.json.encode(run.state).decode()}")
    if earlier:
        told.append(_quoted(earlier, warn))
    preface = "\n\n".join(told).replace("</front_end", "<\\/front_end")
    return f"{_OPEN}\n{preface}\n{_CLOSE}" if told else ""


def _quoted(messages: Sequence[AgUiMessage], warn: Warn) -> str:
    lines: list[str] = []
    for message in messages:
        calls = (f"{c.function.name} {c.function.arguments}" for c in message.tool_calls or ())
        lines += filter(None, (f"[{message.role}]", message.text, *calls))
    text = "\n\n".join(lines)
    how_much = "the end of the text" if len(text) > _MOST_EARLIER_CHARACTERS else "the text"
    warn(
        f"the host's conversation lacks {len(messages)} earlier messages, so the model is given "
        f"{how_much} of those, without any attachments"
    )
    text = text[-_MOST_EARLIER_CHARACTERS:]
    return f"A record of the messages that came just before this one:\n\n{text}"


def _media_of(part: AgUiPart) -> Media:
    """Raises a `ValueError` whose message says what the part is or has."""
    if part.source is not None:
        kind, value, mime_type = part.source.type, part.source.value, part.source.mime_type
    else:
        kind, value, mime_type = "data" if part.data else "url", part.data or part.url or "", None
    if kind == "url" and value.startswith("data:"):
        header, _, value = value.removeprefix("data:").partition(",")
        data, mime_type = unquote_to_bytes(value), header.partition(";")[0] or mime_type
        data = _decoded(data) if header.endswith(";base64") else data
    elif kind == "data":
        data = _decoded(value.encode())
    else:
        raise ValueError("has no data of its own, and the host fetches nothing; send it as `data`")
    name = part.metadata.get("filename") if isinstance(part.metadata, dict) else part.filename
    mime_type = mime_type or part.mime_type or "application/octet-stream"
    return Media(data, mime_type, name if isinstance(name, str) else None)


def _decoded(base64: bytes) -> bytes:
    try:
        return binascii.a2b_base64(b"".join(base64.split()), strict_mode=True)
    except binascii.Error:
        raise ValueError("has data that is not base64") from None


def _listed(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
