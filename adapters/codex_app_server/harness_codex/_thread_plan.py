"""What an attempt needs its thread to be loaded with, on one child."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from harness_codex import _params, _project
from harness_codex._connection import CodexConnection
from harness_codex._hidden import hidden_paths
from harness_codex._launch import NO_SNAPSHOT
from harness_codex._sandbox import NOT_SEALED, Sandbox, is_sealed
from harness_codex._settings import Settings
from harness_codex._setup import Configuration
from harness_codex._turn_env import env_config
from harness_codex._user_files import SYSTEM_FOLDER, content
from harness_codex._wire import Json
from harness_protocol import Attempt
from harness_protocol.errors import SelectionError


class ThreadPlan(NamedTuple):
    """`params` load the thread. A loaded one will do only if it has an equal `setup`.

    `attempt` has all of the instructions that we send, and `project` those that Codex reads itself.
    `for_policy` are the params that the tool policy adds to the turn's.
    """

    attempt: Attempt
    found: Configuration
    project: str
    sandbox: Sandbox
    params: Json
    for_policy: Json
    setup: object


def plan_thread(
    attempt: Attempt, temp: str | None, connection: CodexConnection, found: Configuration
) -> ThreadPlan:
    """Raises `SelectionError` or `ConfigError` if this child cannot run the attempt."""
    own, modern, given = found.own, connection.is_modern, connection.launch.given
    hidden, project = [], ""
    if attempt.project_instructions:
        if given.config.get(_project.LIMIT) == 0:
            given.refuse(_project.LIMIT, "use the option project_instructions")
        project = _project.read_instructions(attempt.workspace, own)
    if is_sealed(attempt):
        hidden = hidden_paths(attempt, connection.context, connection.settings, modern=modern)
        instructions = "\n\n".join(filter(None, (attempt.instructions, project)))
        attempt, project = replace(attempt, instructions=instructions), ""
    sandbox = Sandbox(attempt, own, hidden, temp, modern=modern, hooked=connection.guard.hooked)
    if is_sealed(attempt) and not modern:
        _require_old_seal(hidden, own, connection.launch.home)
    of_turn = env_config(attempt.env, sandbox.temp, own, is_confined=sandbox.is_confined)
    if attempt.env:
        given.require_agreement(NO_SNAPSHOT, "it would write the turn's env to disk")
        of_turn |= NO_SNAPSHOT
    if is_sealed(attempt) or not attempt.project_instructions:
        of_turn[_project.LIMIT] = 0
    # A profile is bound to its workspace.
    setup: object = own.config, of_turn, sandbox.config, sandbox.config and attempt.workspace
    if modern:
        # After a compaction, a thread has the instructions that it was loaded with. And only a load
        # makes Codex read the project's again, or any rules and hooks.
        rules = list(_rules_and_hooks(attempt.workspace, connection.launch.home))
        setup = setup, attempt.instructions, project, rules
    for key in (*connection.hook_trust, *sandbox.config.keys() - {"default_permissions"}):
        given.refuse(key, "the host makes that setting itself")
    config = found.config | connection.hook_trust | of_turn
    params = _params.thread_params(attempt, sandbox, own, config)
    for_policy = connection.guard.turn_params(
        is_confined=sandbox.is_confined, modern=modern, fails_closed=connection.hooks_fail_closed
    )
    return ThreadPlan(attempt, found, project, sandbox, params, for_policy, setup)


def _rules_and_hooks(workspace: str, home: Path) -> Iterator[tuple[str, bytes]]:
    """The path and the content of each such file that a thread in this workspace may obey."""
    parts = workspace.split(os.sep)
    above = (os.sep.join([*parts[:depth], ".codex"]) for depth in range(1, len(parts) + 1))
    for folder in filter(os.path.isdir, (str(SYSTEM_FOLDER), str(home), *above)):
        paths = [f"{folder}/hooks.json"]
        with suppress(OSError):
            paths += sorted(entry.path for entry in os.scandir(f"{folder}/rules"))
        yield from ((path, data) for path in paths if (data := content(path)))


def _require_old_seal(hidden: Sequence[Path], own: Settings, home: Path) -> None:
    """Raise `SelectionError` where an older Codex's sandbox would fail, or let a command out."""
    if len(files := [str(path) for path in hidden if path.is_file()]) > 1:
        raise SelectionError(
            f"this Codex can hide only one file from its sandbox, and not {', '.join(files)}, "
            f"{NOT_SEALED}; upgrade it"
        )
    layers = (layer for layer in own.layers if not layer.disabled_reason)
    projects = [Path(name) for layer in layers if (name := layer.name.dot_codex_folder)]
    for folder in (home, SYSTEM_FOLDER, *projects):
        for file in folder.glob("rules/*.rules"):
            if content(file):
                raise SelectionError(
                    f"this Codex lets the rules in {file} take a command out of its sandbox, "
                    f"{NOT_SEALED}; upgrade it, or remove that file"
                )
