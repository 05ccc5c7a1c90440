"""Run agent turns on native harnesses, each in a child process, behind one API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness_host import errors, events, hooks
    from harness_host._api.host import Host
    from harness_host._api.inventory import HarnessInfo, ModelInfo
    from harness_host._api.session import Session, SessionStatus
    from harness_host._api.turn import Turn, TurnStatus
    from harness_host._handlers import ALWAYS, DEFER, ApprovalRequest, InputRequest
    from harness_host._spec import Options, TurnOptions
    from harness_host.selection._selector import Selection
    from harness_host.store import SearchHit, SessionInfo, TranscriptEntry
    from harness_host.tools.define._decorator import tool
    from harness_protocol import (
        HostError,
        Manifest,
        Media,
        Plugin,
        Tool,
        ToolResult,
        TurnResult,
        __version__,
    )
    from harness_protocol.hooks import TurnContext

# Each name is imported when it is first used, so that `harness-host --help` starts quickly.
_HOMES = {
    "harness_host._api.host": ["Host"],
    "harness_host._handlers": ["ALWAYS", "DEFER", "ApprovalRequest", "InputRequest"],
    "harness_host._spec": ["Options", "TurnOptions"],
    "harness_host.selection._selector": ["Selection"],
    "harness_host._api.session": ["Session", "SessionStatus"],
    "harness_host._api.inventory": ["HarnessInfo", "ModelInfo"],
    "harness_host._api.turn": ["Turn", "TurnStatus"],
    "harness_host.store": ["SearchHit", "SessionInfo", "TranscriptEntry"],
    "harness_host.tools.define._decorator": ["tool"],
    "harness_protocol.hooks": ["TurnContext"],
}

__all__ = [
    "ALWAYS",
    "DEFER",
    "ApprovalRequest",
    "HarnessInfo",
    "Host",
    "HostError",
    "InputRequest",
    "Manifest",
    "Media",
    "ModelInfo",
    "Options",
    "Plugin",
    "SearchHit",
    "Selection",
    "Session",
    "SessionInfo",
    "SessionStatus",
    "Tool",
    "ToolResult",
    "TranscriptEntry",
    "Turn",
    "TurnContext",
    "TurnOptions",
    "TurnResult",
    "TurnStatus",
    "__version__",
    "errors",
    "events",
    "hooks",
    "tool",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name in ("errors", "events", "hooks"):
            return import_module(f"{__name__}.{name}")
        home = next((home for home, names in _HOMES.items() if name in names), "harness_protocol")
        globals()[name] = value = getattr(import_module(home), name)
        return value
