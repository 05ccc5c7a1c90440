"""The kinds of `session/update`."""

from harness_protocol._acp._content import Block, CallFields, Unchecked, Wire
from harness_protocol._acp._setup import ConfigOption


class PlanEntry(Wire, frozen=True, omit_defaults=False):  # The schema requires every field.
    content: str
    status: str = "pending"
    priority: Unchecked = "medium"


class PlanBody(Wire, frozen=True):
    """A plan of the type `items`, which has `entries`, or `markdown`, which has `content`."""

    entries: tuple[PlanEntry, ...] = ()
    content: str = ""
    type: Unchecked = None
    plan_id: Unchecked = None


class _Update(Wire, frozen=True, tag_field="sessionUpdate"):
    pass


class MessageChunk(_Update, frozen=True, tag="agent_message_chunk"):
    content: Block
    message_id: str | None = None


class UserChunk(_Update, frozen=True, tag="user_message_chunk"):
    """Part of a user's message, which matters only in the replay of a loaded session."""

    content: Unchecked = None
    message_id: Unchecked = None


class ThoughtChunk(_Update, frozen=True, tag="agent_thought_chunk"):
    content: Block
    message_id: Unchecked = None


class CallBegun(CallFields, frozen=True, tag_field="sessionUpdate", tag="tool_call"):
    pass


class CallChanged(CallFields, frozen=True, tag_field="sessionUpdate", tag="tool_call_update"):
    pass


class Plan(_Update, frozen=True, tag="plan"):
    entries: tuple[PlanEntry, ...]


class PlanReplaced(_Update, frozen=True, tag="plan_update"):
    plan: PlanBody


class PlanRemoved(_Update, frozen=True, tag="plan_removed"):
    plan_id: Unchecked = None


class OptionsChanged(_Update, frozen=True, tag="config_option_update"):
    config_options: tuple[ConfigOption, ...]


class ModeChanged(_Update, frozen=True, tag="current_mode_update"):
    current_mode_id: str


class Advice(_Update, frozen=True, tag="notice"):
    title: str
    description: str | None = None
    severity: Unchecked = None


class Compacting(_Update, frozen=True, tag="compaction_update"):
    compaction_id: str
    status: str
    summary: tuple[Block, ...] | None = None
    error: str | None = None


class SummaryChunk(_Update, frozen=True, tag="compaction_summary_chunk"):
    content: Block


Update = (
    MessageChunk
    | UserChunk
    | ThoughtChunk
    | CallBegun
    | CallChanged
    | Plan
    | PlanReplaced
    | PlanRemoved
    | OptionsChanged
    | ModeChanged
    | Advice
    | Compacting
    | SummaryChunk
)


class Notification(Wire, frozen=True):
    """The params of `session/update`."""

    session_id: str
    update: Update
