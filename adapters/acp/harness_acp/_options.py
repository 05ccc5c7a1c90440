"""An attempt's options in ACP's own terms, and the refusal of those that an agent cannot honour."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from urllib.parse import quote

from harness_acp._connection import AcpConnection
from harness_acp._modes import SANDBOXED
from harness_protocol import Attempt, Media, find_skills, parse_skill
from harness_protocol.errors import InputError, SelectionError

_READ_CHARACTERS = 16_000
_SKILLS = (
    "These skills have instructions for particular tasks. When a task fits one, read its file "
    "first. The paths in that file are relative to its folder."
)


def needs_known_agent(attempt: Attempt) -> bool:
    """Whether the attempt has an option for which we must know the agent before we start it."""
    has_folders = attempt.writable or attempt.readable
    is_limited = attempt.max_tool_calls is not None or not attempt.project_instructions
    return bool(attempt.env or attempt.credentials or has_folders or is_limited)


def require_options(connection: AcpConnection, attempt: Attempt) -> None:
    """Raise `SelectionError` for an option that this agent cannot honour."""
    agent, can = connection.agent, connection.can
    takes_folders = agent.launch or can.session_capabilities.additional_directories is not None
    if attempt.images and not can.prompt_capabilities.image:
        raise SelectionError(
            f"{connection.name} takes no images; send none, or use another runtime"
        )
    cannot = {
        "leave out a workspace's instructions; drop project_instructions": (
            not (attempt.project_instructions or agent.drops_instructions)
        ),
        "set variables for its commands alone; leave env out": attempt.env and not agent.launch,
        "use a turn's own key; have credentials return None for it": (
            attempt.credentials and not agent.takes_key
        ),
        "write in more folders; leave writable out": attempt.writable and not takes_folders,
        "report each of its tool calls; leave max_tool_calls out": (
            attempt.max_tool_calls is not None and agent.hides_calls
        ),
    }
    for what, is_needed in cannot.items():
        if is_needed:
            raise SelectionError(f"runtime {connection.harness} cannot {what}, or use another one")


def require_network(connection: AcpConnection, attempt: Attempt) -> None:
    """Raise `SelectionError` if the attempt wants a network, and the agent's mode has none."""
    mode = connection.modes.current if connection.modes else None
    open_mode = connection.agent.unsandboxed_mode
    if attempt.network and (mode != open_mode if open_mode else mode in SANDBOXED):
        raise SelectionError(
            f"runtime {connection.harness} cannot give commands a network in the mode {mode}; use "
            "full access with asksFirst, and no tool policy or max_tool_calls"
        )


def file_blocks(connection: AcpConnection, attempt: Attempt) -> list[dict[str, Any]]:
    """The attempt's PDFs, as embedded resources. The prompt has the path of every file."""
    if connection.agent.spells_out_files or not connection.can.prompt_capabilities.embedded_context:
        return []
    return [_embedded(file) for file in attempt.files if file.mime_type == "application/pdf"]


def describe_skills(folders: Iterable[str]) -> str:
    """The skills in these folders, as instructions. This blocks.

    An agent's own loader of skills would also obey the tools and hooks that a skill grants itself.
    """
    entries = [_entry(skill / "SKILL.md") for skill in find_skills(folders)]
    return "\n\n".join((_SKILLS, *entries)) if entries else ""


def are_inside(paths: Iterable[str], folders: Iterable[str]) -> bool:
    """Whether there are paths, and each is in one of the folders once links are followed."""
    roots = [os.path.realpath(folder) for folder in folders]
    inside = [
        os.path.isabs(path)
        and "\0" not in path
        and any(map(Path(os.path.realpath(path)).is_relative_to, roots))
        for path in paths
    ]
    return bool(inside) and all(inside)


def _embedded(file: Media) -> dict[str, Any]:
    uri = f"attachment:///{quote(file.name or 'file.pdf', safe='', errors='replace')}"
    resource = {"uri": uri, "mimeType": file.mime_type, "blob": file.base64}
    return {"type": "resource", "resource": resource}


def _entry(file: Path) -> str:
    try:
        with file.open(encoding="utf-8-sig", errors="replace") as source:
            name, description, _ = parse_skill(source.read(_READ_CHARACTERS), file.parent)
    except OSError as error:
        raise InputError(f"cannot read the skill {file}: {error.strerror}") from None
    return f"file: {file}\nname: {name}\ndescription: {description}"
