"""Choosing the agent's mode, which decides what it does without asking.

ACP does not say what a mode means, so we go by the ids that agents use, however they spell them.
"""

from harness_acp._choices import Choice
from harness_protocol import Access, Attempt
from harness_protocol.errors import SelectionError

SANDBOXED = ("read-only", "workspace-write")
"""The modes in which an agent asks only for what its own sandbox does not allow."""

_ASKING = ("read-only", "default", "ask")
# The best first. An agent that asks fits any access, since the host then decides.
_FITTING: dict[Access, tuple[str, ...]] = {
    "read-only": _ASKING,
    "workspace-write": ("workspace-write", *_ASKING),
    "full": ("agent-full-access", "full-access", "default"),
}
# The first two allow less than asking does. opencode's `build` follows its `permission` setting.
_KEPT = ("plan", "dontAsk", "build")
_UNASKING = (
    "acceptEdits",
    "agent-full-access",
    "auto",
    "auto-edit",
    "bypassPermissions",
    "full-access",
    "workspace-write",
    "yolo",
)
# Codex's own rules on files. One may hide a folder, which no other mode would do, or allow writes.
_PROFILE = "permission-profile:"


def fitting_mode(modes: Choice, attempt: Attempt, agent: str) -> str | None:
    """The mode that the agent must be in for the attempt, which may be its current one.

    Raises `SelectionError` if it has none that keeps to the attempt's limits. Modes that we do not
    know rest on the user's `asksFirst`.
    """
    # The tool policy and the hooks see only the calls that the agent asks about.
    access = "read-only" if attempt.check_tools else attempt.access
    current = modes.current or ""
    if _is_among(current, _KEPT) or (current.startswith(_PROFILE) and access == "full"):
        return current
    if current.startswith(_PROFILE):
        raise SelectionError(
            f"{agent} is in the mode {current}, which may write without asking, and any other mode "
            "would drop that profile's rules; use full access and no tool policy, or give up the "
            "profile with INITIAL_AGENT_MODE=read-only in the harness's env"
        )
    offered = {_letters(mode): mode for mode in modes.values}
    fitting = next(filter(None, (offered.get(_letters(mode)) for mode in _FITTING[access])), None)
    if fitting is None and access != "full" and _is_among(current, _UNASKING):
        raise SelectionError(
            f"{agent} acts without asking in the mode {current}, and has no mode that is known to "
            f"ask (it has {', '.join(modes.values)}); start it in one that does, or use full "
            "access and no tool policy"
        )
    return fitting or modes.current


def _is_among(mode: str, known: tuple[str, ...]) -> bool:
    return _letters(mode) in map(_letters, known)


def _letters(mode: str) -> str:
    return "".join(filter(str.isalnum, mode)).lower()
