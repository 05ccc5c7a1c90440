"""An attempt, as the params of Codex's requests."""

import re
import uuid
import zlib
from collections.abc import Iterator, Sequence

import msgspec

from harness_codex._routes import is_official
from harness_codex._wire import Json
from harness_protocol import Attempt, Entry, entry_text

_SANDBOXES = {
    "read-only": "readOnly",
    "workspace-write": "workspaceWrite",
    "full": "dangerFullAccess",
}
_BATCH_BYTES = 8 << 20


def fingerprint(attempt: Attempt) -> Json:
    """What a thread was started with, to be kept in its binding.

    A change of `tools` needs a new thread. So does a change of `provider`, since one provider
    cannot read another's encrypted reasoning. A change of `setup` (the instructions, and whether
    there is a thinking level) does not, but must then be sent with every turn.
    """
    route = attempt.route
    return {
        "provider": "openai" if is_official(route) else route.provider,
        "tools": _digest(sorted(attempt.tools, key=lambda tool: tool.name)),
        "setup": _digest((attempt.instructions, attempt.thinking is None)),
    }


def _digest(value: object) -> str:
    data = msgspec.json.encode(value, order="sorted")
    return f"{len(data)}:{zlib.crc32(data):08x}"


def _common(attempt: Attempt) -> Json:
    return {
        "model": attempt.route.model,
        "cwd": attempt.workspace,
        "approvalPolicy": "never" if attempt.access == "full" else "on-request",
        "approvalsReviewer": "user",
    }


def thread_params(attempt: Attempt) -> Json:
    # Each turn brings its own sandbox. A writable one here would make Codex record the workspace
    # as trusted in the user's config, and then obey whatever config the agent leaves in it.
    return {
        **_common(attempt),
        "sandbox": "read-only",
        "developerInstructions": attempt.instructions or None,
    }


def start_params(attempt: Attempt, modern: bool) -> Json:
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": tool.input_schema if modern else _spelt_out(tool.input_schema),
        }
        for tool in attempt.tools
    ]
    return {**thread_params(attempt), "dynamicTools": tools, "ephemeral": attempt.session is None}


def _spelt_out(root: Json) -> object:
    """The schema with no `$ref` or `oneOf`. Older releases turn those into plain strings."""

    def rewrite(part: object, inside: tuple[str, ...]) -> object:
        match part:
            case {"$ref": str(ref), **rest}:
                *_, section, name = f"/{ref}".split("/")
                target = root.get(section, {}).get(name)
                if not isinstance(target, dict) or ref in inside:
                    return {"type": "object", "additionalProperties": True}
                return rewrite({**target, **rest}, (*inside, ref))
            case {"oneOf": list(variants), **rest}:
                return rewrite({**rest, "anyOf": variants}, inside)
            case dict():
                return {key: rewrite(value, inside) for key, value in part.items()}
            case list():
                return [rewrite(value, inside) for value in part]
        return part

    return rewrite({k: v for k, v in root.items() if k not in ("$defs", "definitions")}, ())


def text_input(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def turn_params(attempt: Attempt, *, override_setup: bool) -> Json:
    images = [{"type": "image", "url": image.data_url} for image in attempt.images]
    params = {
        **_common(attempt),
        "input": text_input(attempt.prompt) + images,
        "sandboxPolicy": {"type": _SANDBOXES[attempt.access]},
    }
    if attempt.thinking == "off":
        params["effort"] = "none"
    elif attempt.thinking:
        params |= {"effort": attempt.thinking, "summary": "auto"}
    if attempt.output_schema is not None:
        params["outputSchema"] = attempt.output_schema
    if override_setup:
        # We send the setup as a collaboration mode. That is the only form which takes effect at
        # once, survives a compaction, and can unset the effort.
        settings = {
            "model": attempt.route.model,
            "reasoning_effort": params.get("effort"),
            "developer_instructions": _superseding(attempt.instructions),
        }
        params["collaborationMode"] = {"mode": "default", "settings": settings}
    return params


def _superseding(instructions: str) -> str:
    if not instructions:
        return "Any earlier instructions of the application no longer apply."
    return f"These replace any earlier instructions of the application:\n\n{instructions}"


def history_batches(entries: Sequence[Entry]) -> Iterator[list[Json]]:
    """Entries as Responses items, in batches that stay far below the limit on a line."""
    batch: list[Json] = []
    size = 0
    for entry in entries:
        batch += _history_items(entry)
        size += len(entry.text) + sum(len(media.data) for media in entry.media)
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _history_items(entry: Entry) -> list[Json]:
    if entry.call is not None:
        call_id = f"call_{uuid.uuid4().hex}"  # Our own ids are unique only within a turn.
        name = re.sub(r"[^\w-]", "_", entry.call.name, flags=re.ASCII)[:64]
        arguments = msgspec.json.encode(entry.call.arguments).decode()
        output = entry.text if entry.status == "completed" else f"({entry.status}) {entry.text}"
        return [
            {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments},
            {"type": "function_call_output", "call_id": call_id, "output": output},
        ]
    if entry.role == "user":
        content = [{"type": "input_text", "text": entry.text}]
        content += [
            {"type": "input_image", "image_url": m.data_url} for m in entry.media if m.is_image
        ]
        return [{"type": "message", "role": "user", "content": content}]
    if not (text := entry_text(entry)):
        return []
    content = [{"type": "output_text", "text": text}]
    return [{"type": "message", "role": "assistant", "content": content}]
