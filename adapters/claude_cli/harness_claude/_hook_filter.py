"""Runs one of the user's PreToolUse hooks, and passes on only its objection to the call.

    python _hook_filter.py COMMAND...

A hook can also approve a call, or rewrite it after the host has checked it. Either would get round
the turn's access. This is a script, and imports nothing of the package.
"""

import json
import subprocess
import sys
from typing import Any


def objection(answer: dict[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {key: answer[key] for key in ("continue", "stopReason") if key in answer}
    if answer.get("decision") == "block":
        kept |= {key: answer[key] for key in ("decision", "reason") if key in answer}
    specific = answer.get("hookSpecificOutput") or {}
    if (decision := specific.get("permissionDecision")) in ("deny", "ask", "defer"):
        kept["hookSpecificOutput"] = {
            "hookEventName": "PreToolUse",
            "permissionDecision": "deny" if decision == "deny" else "ask",
            "permissionDecisionReason": specific.get("permissionDecisionReason", ""),
        }
    return kept


if __name__ == "__main__":
    hook = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, check=False)
    try:
        if hook.stdout.lstrip().startswith(b"{"):
            json.dump(objection(json.loads(hook.stdout)), sys.stdout)
    finally:
        if hook.returncode:  # Status 2 blocks the call, whatever the hook printed.
            sys.exit(hook.returncode)
