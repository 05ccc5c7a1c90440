"""The command hooks that the host configured. They are the only commands that the fake runs."""

import json
import re
import subprocess
import zlib
from collections.abc import Iterator

from harness_codex.testing._steps import Json
from harness_codex.testing._threads import Thread

_EVENTS = {"PreToolUse": "preToolUse", "PostToolUse": "postToolUse"}
_SOURCE = "/<session-flags>/config.toml"
_BLOCKING_STATUS = 2


def _configured(config: Json, event: str) -> Iterator[Json]:
    for order, group in enumerate(config.get(f"hooks.{event}", ())):
        for index, hook in enumerate(group["hooks"]):
            yield {
                "key": f"{_SOURCE}:{event}:{order}:{index}",
                "eventName": _EVENTS[event],
                "handlerType": "command",
                "command": hook["command"],
                "matcher": group.get("matcher"),
                "timeoutSec": hook.get("timeout", 600),
                "currentHash": f"{zlib.crc32(hook['command'].encode()):08x}",
                "displayOrder": order,
                "enabled": True,
                "isManaged": False,
                "source": "sessionFlags",
                "sourcePath": _SOURCE,
                "trustStatus": "untrusted",
            }


def list_hooks(config: Json) -> list[Json]:
    return [hook for event in _EVENTS for hook in _configured(config, event)]


def run_hooks(thread: Thread, event: str, call: Json) -> bool:
    """Run the hooks of an event, and return whether the call may go ahead.

    Like the real Codex, a fake of a newer release skips a hook that is not trusted.
    """
    config, allowed = thread.overrides | thread.options.get("config", {}), True
    for hook in _configured(config, event):
        trusted = config.get("hooks.state", {}).get(hook["key"], {}).get("trusted_hash")
        runs = thread.old or trusted == hook["currentHash"]
        if runs and re.search(hook["matcher"] or "", call["tool_name"]):
            given = json.dumps({"hook_event_name": event, "cwd": thread.options["cwd"], **call})
            command = ["/bin/sh", "-c", hook["command"]]
            allowed &= not _blocks(
                subprocess.run(command, input=given.encode(), capture_output=True)
            )
    return allowed


def _blocks(done: subprocess.CompletedProcess[bytes]) -> bool:
    """Whether a hook's result blocks the call. A hook that merely fails lets the call run."""
    if done.returncode == _BLOCKING_STATUS:
        return bool(done.stderr.strip())
    return done.returncode == 0 and bool(re.search(rb'"permissionDecision":\s*"deny"', done.stdout))
