"""The contract between harness-host and its harnesses, and the kit for writing one."""

from collections.abc import Callable
from typing import Any

from harness_protocol import errors, events, hooks
from harness_protocol._about import __version__
from harness_protocol._contract.context import HarnessContext, HarnessSettings
from harness_protocol._contract.harness import (
    AuthState,
    Contract,
    Harness,
    HostLink,
    Report,
    Support,
)
from harness_protocol._contract.plugin import (
    Assembled,
    ContextEngine,
    Manifest,
    Plugin,
    PluginApi,
    Provider,
    Tool,
)
from harness_protocol._contract.section import HarnessSection, SectionReader
from harness_protocol._data.attempt import (
    ACCESS_LEVELS,
    NATIVE_TOOLS,
    Access,
    Attempt,
    Binding,
    Branch,
    Continuation,
    RepairPolicy,
    Route,
    RuntimePlan,
    Thinking,
)
from harness_protocol._data.changes import FileChange, ToolKind
from harness_protocol._data.content import (
    Answers,
    Approval,
    Entry,
    Media,
    Option,
    PlanStep,
    Question,
    ToolCall,
    ToolResult,
    ToolSpec,
    ToolStatus,
    Verdict,
)
from harness_protocol._data.record import Record
from harness_protocol._data.result import (
    AttemptResult,
    AttemptSummary,
    ErrorInfo,
    ThreadState,
    TokenUsage,
    TurnResult,
    classify_outcome,
    is_silent,
    may_become_silent,
)
from harness_protocol._kit.forks import delay_forks, keep_from_forks
from harness_protocol._kit.history import entry_text, estimate_tokens, prompt_with_history
from harness_protocol._kit.plain import MAX_NESTING, is_too_deep, plain_json, plain_text
from harness_protocol._kit.questions import format_questions, parse_answers
from harness_protocol._kit.secrets import Secrets
from harness_protocol._kit.skills import find_skills, parse_skill
from harness_protocol._kit.tasks import Tasks, open_tasks
from harness_protocol._kit.threads import run_in_thread
from harness_protocol._kit.waits import Waits
from harness_protocol.errors import HostError


def serve(harness: Harness | Callable[[dict[str, Any]], Harness]) -> None:
    """Serve a harness on stdin and stdout in Harness Protocol 1, until end of input.

    To take the `config` of the host's settings, give a function that makes the harness from it.
    """
    from harness_protocol.stdio._server import serve_harness  # A host never needs it.

    serve_harness(harness)


__all__ = [
    "ACCESS_LEVELS",
    "MAX_NESTING",
    "NATIVE_TOOLS",
    "Access",
    "Answers",
    "Approval",
    "Assembled",
    "Attempt",
    "AttemptResult",
    "AttemptSummary",
    "AuthState",
    "Binding",
    "Branch",
    "ContextEngine",
    "Continuation",
    "Contract",
    "Entry",
    "ErrorInfo",
    "FileChange",
    "Harness",
    "HarnessContext",
    "HarnessSection",
    "HarnessSettings",
    "HostError",
    "HostLink",
    "Manifest",
    "Media",
    "Option",
    "PlanStep",
    "Plugin",
    "PluginApi",
    "Provider",
    "Question",
    "Record",
    "RepairPolicy",
    "Report",
    "Route",
    "RuntimePlan",
    "Secrets",
    "SectionReader",
    "Support",
    "Tasks",
    "Thinking",
    "ThreadState",
    "TokenUsage",
    "Tool",
    "ToolCall",
    "ToolKind",
    "ToolResult",
    "ToolSpec",
    "ToolStatus",
    "TurnResult",
    "Verdict",
    "Waits",
    "__version__",
    "classify_outcome",
    "delay_forks",
    "entry_text",
    "errors",
    "estimate_tokens",
    "events",
    "find_skills",
    "format_questions",
    "hooks",
    "is_silent",
    "is_too_deep",
    "keep_from_forks",
    "may_become_silent",
    "open_tasks",
    "parse_answers",
    "parse_skill",
    "plain_json",
    "plain_text",
    "prompt_with_history",
    "run_in_thread",
    "serve",
]
