"""The launch for one attempt: its model, its tools, and what its options ask of the CLI."""

import os
from pathlib import Path

from msgspec.structs import replace

from harness_claude import _sandbox, _skills
from harness_claude import _variables as variables
from harness_claude._config import check_config_for
from harness_claude._launch import Launch
from harness_claude._thinking import thinking_flags
from harness_claude._tools import offered_tools
from harness_protocol import Attempt, HarnessContext
from harness_protocol.errors import SelectionError
from harness_protocol.mcp_tools import SERVER_NAME
from harness_protocol.transport import key_files, state_roots

_HOST_SERVER = f'{{"mcpServers":{{"{SERVER_NAME}":{{"type":"sdk","name":"{SERVER_NAME}"}}}}}}'
_BUDGET = "MAX_THINKING_TOKENS"
_SUBAGENT_MODEL = "CLAUDE_CODE_SUBAGENT_MODEL"


def launch_with_options(
    launch: Launch, attempt: Attempt, project_instructions: str, context: HarnessContext
) -> Launch:
    """Raises `SelectionError` or `ConfigError` for an option that cannot hold. This blocks."""
    check_config_for(attempt, launch.config)
    theirs = launch.settings.get("sandbox", {})
    _sandbox.check_network(attempt, theirs)
    skills = _skills.read_skills(attempt.skills)
    readable = tuple(dict.fromkeys((*attempt.readable, *(skill.folder for skill in skills))))
    _check_outside_threads((*attempt.writable, *readable), context)
    # A subagent runs on the turn's model, which may be the only one that the route serves.
    env = {_SUBAGENT_MODEL: attempt.route.model} | launch.env | (_skills.ENV if skills else {})
    if attempt.thinking:
        env.pop(_BUDGET, None)  # It would overrule the turn's level.
    sandbox = None
    if attempt.os_sandbox:
        _check_outside_threads((attempt.workspace,), context)
        env |= _sandbox.ENV
        sandbox = _sandbox.plan_sandbox(
            attempt,
            theirs,
            readable=readable,
            # The CLI's own home has the threads of the user's login.
            private=(
                *state_roots(context.host_state_dir or context.state_dir),
                launch.settings_file.parent,
            ),
            keys=_key_files(launch, context),
            guarded=launch.scripts,
            variables=launch.hidden,
        )
    shared = _joined(project_instructions, _skills.describe_skills(skills))
    return replace(
        launch,
        env=env,
        workspace=attempt.workspace,
        flags=_flags(attempt, has_skills=bool(skills)),
        instructions=_joined(shared, attempt.instructions),
        subagent_instructions=shared,
        tools=attempt.tools,
        skills=skills,
        readable=readable,
        writable=attempt.writable,
        shell_env=attempt.env,
        sandbox=sandbox,
    )


def _flags(attempt: Attempt, *, has_skills: bool) -> tuple[str, ...]:
    return (
        f"--model={attempt.route.model}",
        f"--tools={','.join(offered_tools(attempt.denied_tools, has_skills=has_skills))}",
        "--thinking-display=summarized",
        *thinking_flags(attempt.thinking),
        *([f"--mcp-config={_HOST_SERVER}"] if attempt.tools else []),
    )


def _joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _check_outside_threads(folders: tuple[str, ...], context: HarnessContext) -> None:
    if not folders:
        return
    own = context.state_dir
    threads = os.path.realpath(own.parent if context.host_state_dir else own)  # Every runtime's.
    for folder in folders:
        if Path(os.path.realpath(folder)).is_relative_to(threads):
            raise SelectionError(
                f"{folder} holds the threads of other sessions; use another folder"
            )


def _key_files(launch: Launch, context: HarnessContext) -> list[Path]:
    """The harness's `env` can give the CLI another home, and name more files with keys."""
    home, public = launch.settings_file.parent, set(map(launch.env.get, variables.AUTHORITIES))
    logins = (launch.settings_file, home / ".credentials.json", home.parent / ".claude.json")
    named = (Path(file) for file in launch.files if file not in public)
    return key_files((*context.private_files, *logins, *named))
