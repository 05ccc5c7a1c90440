"""Comparing what a child has made of its launch with what was asked of it.

The CLI drops a rule, changes the model or lowers the effort, and tells only those who ask.
"""

from harness_claude._connection import ClaudeConnection
from harness_claude._failures import missing_certificates
from harness_claude._thinking import thinking_notice
from harness_claude._user import without_settings
from harness_claude._wire import Model
from harness_protocol import Attempt
from harness_protocol.errors import SelectionError


def check_model(connection: ClaudeConnection, asked: str) -> None:
    """Raise if the user's settings rule the model out, since the CLI would use another."""
    used = connection.applied.applied.model
    if "availableModels" not in connection.applied.effective or asked.partition("[")[0] in used:
        return
    if not any((m.value, m.resolved_model) == (asked, used) for m in connection.greeting.models):
        raise SelectionError(
            f"the Claude CLI's setting availableModels does not allow {asked};"
            f" choose another model, or add it in {connection.launch.settings_file}"
        )


def notices_at_start(connection: ClaudeConnection) -> list[str | None]:
    launch = connection.launch
    notices = [launch.account.notice, *missing_certificates(launch.env)]
    if connection.settings_error:
        return [*notices, without_settings(connection.settings_error)]
    accepted = connection.applied.effective.get("permissions", {})
    for kind in ("deny", "ask"):
        notices += (
            f"the Claude CLI ignores the malformed {kind} rule {rule!r} in {launch.settings_file}"
            for rule in launch.settings.get("permissions", {}).get(kind, ())
            if rule not in accepted.get(kind, ())
        )
    if (
        launch.settings.get("sandbox", {}).get("enabled")
        and not connection.greeting.sandbox_enabled
    ):
        notices.append(
            f"commands run without the sandbox that {launch.settings_file} asks for, because the"
            " Claude CLI cannot start it; on Linux, install bubblewrap and socat"
        )
    return notices


def notice_of_thinking(connection: ClaudeConnection, attempt: Attempt) -> str | None:
    if attempt.thinking is None:
        return None
    applied = connection.applied.applied
    name = applied.model or attempt.route.model
    listed = (m for m in connection.greeting.models if name in (m.value, m.resolved_model))
    model = next(listed, Model(name))
    return thinking_notice(attempt.thinking, model, applied.effort, connection.launch.env)
