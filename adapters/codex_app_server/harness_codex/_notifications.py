"""The notifications that we know, and that say nothing a caller needs."""

MUTED = (
    "account/rateLimits/updated",
    "hook/started",
    "item/fileChange/outputDelta",
    "item/plan/delta",
    "thread/settings/updated",
    "thread/started",
    "thread/status/changed",
    "turn/diff/updated",
)
"""The frequent ones, which Codex is asked not to send."""

_PREFIXES = (
    *MUTED,
    "account/",
    "app/",
    "autoApprovalReview/",
    "command/exec/",
    "deprecationNotice",
    "externalAgentConfig/",
    "fs/",
    "fuzzyFileSearch/",
    "item/autoApprovalReview/",
    "item/commandExecution/terminalInteraction",
    "item/fileChange/patchUpdated",
    "item/mcpToolCall/progress",
    "mcpServer/",
    "model/safetyBuffering/",
    "model/verification",
    "modelProvider/",
    "process/",
    "project/",
    "remoteControl/",
    "skills/",
    "thread/archived",
    "thread/attachment/",
    "thread/closed",
    "thread/compacted",
    "thread/deleted",
    "thread/environment/",
    "thread/goal/",
    "thread/name/",
    "thread/prediction/",
    "thread/project/",
    "thread/queue/",
    "thread/readState/",
    "thread/realtime/",
    "thread/reverted",
    "thread/sample/",
    "thread/search/",
    "thread/section/",
    "thread/unarchived",
    "turn/moderationMetadata",
    "windows",
)


def is_routine(method: str) -> bool:
    return method.startswith(_PREFIXES)
