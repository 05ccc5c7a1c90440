"""An attempt, as the params of Codex's requests."""

import os
import re
import zlib
from collections.abc import Iterator, Sequence

import msgspec
from msgspec.structs import replace

from harness_codex._routes import is_official
from harness_codex._sandbox import Sandbox
from harness_codex._schemas import dynamic_tools, with_strict_output
from harness_codex._settings import Settings
from harness_codex._thinking import effort_of
from harness_codex._tools import offered_names
from harness_codex._wire import Json
from harness_protocol import Attempt, Entry, entry_text

_BATCH_BYTES = 8 << 20
_OFF = "off"
_LASTING = (
    "model",
    "cwd",
    "approvalPolicy",
    "approvalsReviewer",
    "sandboxPolicy",
    "permissions",
    "effort",
    "summary",
    "collaborationMode",
)


def fingerprint(attempt: Attempt, skills: Sequence[str], project: str) -> Json:
    """What a thread was started with, to be kept in its binding.

    `skills` are the lines that list those, and `project` is the text that Codex itself will read.

    A change of `tools` needs a new thread. So does a change of `provider`, since one provider
    cannot read another's encrypted reasoning. A change of `setup` (the instructions, and whether
    there is a thinking level) does not, but must then be sent with every turn.
    """
    route = attempt.route
    return {
        "provider": "openai" if is_official(route) else route.provider,
        "tools": _digest(sorted(attempt.tools, key=lambda tool: tool.name)),
        "setup": _digest((attempt.instructions, attempt.thinking is None)),
        "instructions": _digest(attempt.instructions),
        "model": route.model,
        "project": _digest(project) if attempt.project_instructions else _OFF,
        "skills": sorted(map(_digest, skills)),
    }


def fits(before: Json, now: Json, *, modern: bool, compact: bool) -> bool:
    """Whether a thread with the fingerprint `before` can serve an attempt.

    A thread cannot forget the project's instructions or a skill that it was told of. An older Codex
    also reads those instructions only for a new thread.
    """
    if before.get("provider") != now["provider"]:
        return False
    if now["project"] == _OFF and before.get("project") != _OFF:
        return False
    if not modern and before.get("project", now["project"]) != now["project"]:
        return False
    # A compaction calls no tool, so the thread will do with whatever tools and skills it has.
    has_its_skills = set(before.get("skills", ())) <= set(now["skills"])
    return compact or (before.get("tools") == now["tools"] and has_its_skills)


def _digest(value: object) -> str:
    data = msgspec.json.encode(value, order="sorted")
    return f"{len(data)}:{zlib.crc32(data):08x}"


def _common(attempt: Attempt, sandbox: Sandbox) -> Json:
    return {
        "model": attempt.route.model,
        "cwd": attempt.workspace,
        "approvalPolicy": sandbox.approval_policy,
        "approvalsReviewer": "user",
    }


def thread_params(attempt: Attempt, sandbox: Sandbox, own: Settings, config: Json) -> Json:
    """The params for starting or resuming a thread."""
    # Ours take the place of the user's own instructions, so they must include them.
    instructions = filter(None, (own.get("developer_instructions"), attempt.instructions))
    return {
        **_common(attempt, sandbox),
        **sandbox.thread,
        # A resumed thread would otherwise stay with the provider that it began on.
        "modelProvider": config.get("model_provider", own.provider),
        "developerInstructions": "\n\n".join(instructions) or None,
        "config": config | sandbox.config,
    }


def start_params(attempt: Attempt, modern: bool) -> Json:
    """The further params for starting one.

    Codex would be quicker with the `historyMode` "legacy". But the thread's file would then lack
    the ends of a script's calls, which a parked turn needs in order to go on.
    """
    names = offered_names(attempt.tools)
    tools = dynamic_tools([replace(t, name=names[t.name]) for t in attempt.tools], modern=modern)
    return {"dynamicTools": tools, "ephemeral": attempt.session is None}


def text_input(text: str) -> list[Json]:
    return [{"type": "text", "text": text}]


def turn_params(attempt: Attempt, sandbox: Sandbox, own: Settings) -> Json:
    attempt = with_strict_output(attempt)
    images = [{"type": "image", "url": image.data_url} for image in attempt.images]
    has_text = attempt.prompt or attempt.continuation is None
    params = {
        **_common(attempt, sandbox),
        **sandbox.turn,
        "input": (text_input(attempt.prompt) if has_text else []) + images,
    }
    if attempt.thinking:
        params["effort"] = effort_of(attempt.thinking)
    if attempt.thinking not in (None, "off"):
        params["summary"] = own.get("model_reasoning_summary") or "auto"
    if attempt.output_schema is not None:
        params["outputSchema"] = attempt.output_schema
    return params


def lasting_settings(params: Json) -> Json:
    """Those of a turn's params that its thread keeps for later turns, until it is unloaded."""
    return {key: params[key] for key in _LASTING if key in params}


def setup_params(attempt: Attempt, own: Settings, modern: bool) -> Json:
    """The further params for a turn whose setup is not the one that its thread began with.

    Only a collaboration mode can unset the effort, or change the instructions of a thread that an
    older Codex has loaded. A newer one is sent an `instructions_message`.
    """
    effort = effort_of(attempt.thinking) if attempt.thinking else own.get("model_reasoning_effort")
    settings = {
        "model": attempt.route.model,
        "reasoning_effort": effort,
        "developer_instructions": "" if modern else _superseding(attempt.instructions),
    }
    return {"collaborationMode": {"mode": "default", "settings": settings}}


def instructions_message(instructions: str) -> Json:
    """New instructions as an item. Newer models have their own text for a collaboration mode."""
    content = [{"type": "input_text", "text": _superseding(instructions)}]
    return {"type": "message", "role": "developer", "content": content}


def _superseding(instructions: str) -> str:
    if not instructions:
        return "Any earlier instructions of the application no longer apply."
    return f"These replace any earlier instructions of the application:\n\n{instructions}"


def history_batches(entries: Sequence[Entry]) -> Iterator[list[Json]]:
    """Entries as Responses items, in batches that stay far below the limit on a line."""
    batch: list[Json] = []
    size = 0
    for entry in entries:
        batch += history_items(entry)
        size += len(entry.text) + sum(len(media.data) for media in entry.media)
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def new_call_id() -> str:
    return f"call_{os.urandom(16).hex()}"  # Our own ids are unique only within a turn.


def output_of(entry: Entry) -> str:
    """A tool entry's result, as the output of its call."""
    return entry.text if entry.status == "completed" else f"({entry.status}) {entry.text}"


def history_items(entry: Entry) -> list[Json]:
    if entry.call is not None:
        call_id, output = new_call_id(), output_of(entry)
        name = re.sub(r"[^\w-]", "_", entry.call.name, flags=re.ASCII)[:64]
        given = entry.call.arguments
        # A model would copy the call, and to the newer ones `exec` is the tool that runs a script.
        if name == "exec" and "command" in given:
            name, given = "exec_command", {"cmd": given["command"]}
        arguments = msgspec.json.encode(given).decode()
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
