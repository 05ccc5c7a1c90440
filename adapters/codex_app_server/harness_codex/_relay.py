"""Brings Codex's tool hooks to the host, over a socket in a folder that only this user can enter.

Releases that do not know `onFailure` run the call if a hook fails in any way but exit status 2 with
a reason. So the hook's command turns every failure into that, and has a timeout that no turn
reaches.
"""

import os
import shlex
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
import msgspec
from anyio.abc import UNIXSocketStream

from harness_codex._wire import HookInput, HookList, Json
from harness_protocol import Tasks, Verdict
from harness_protocol.errors import SelectionError
from harness_protocol.transport import PrivateSocket

# The hook runs outside the sandbox. It is passed as text and not as a file, because this package
# may be installed in the workspace, where the agent could edit the file.
_SCRIPT = """
import socket, sys
call = sys.stdin.buffer.read()
host = socket.socket(socket.AF_UNIX)
host.connect(sys.argv[1])
host.sendall(call)
host.shutdown(socket.SHUT_WR)
verdict = host.makefile("rb").read()
if verdict != b"allow":
    sys.stderr.buffer.write(verdict.removeprefix(b"deny:"))
    sys.exit(2)
"""
_TIMEOUT_SECONDS = 365 * 24 * 3600
# Codex has no item for a call of these, or not always.
_WITHOUT_ITEMS = "^(Bash|.+list_agents|clockcurr_time)$"
_MAX_INPUT_BYTES = 64 << 20
# `cat` drains the hook's input. Codex counts unread input as a failure that lets the call run.
_FAIL_CLOSED = '"$@" || { cat >/dev/null; echo " (not allowed by the host)" >&2; exit 2; }'


class Relay:
    """Installs hooks in one Codex child, and passes the input of each hook to `judge`."""

    def __init__(self, judge: Callable[[HookInput], Awaitable[Verdict]]) -> None:
        self._judge = judge
        self._socket = PrivateSocket(prefix="harness-host-", purpose="Codex's hooks")
        self.path = self._socket.path
        ask = [os.path.realpath(sys.executable), "-ISc", _SCRIPT, self.path]
        self._before = shlex.join(["exec", "/bin/sh", "-c", _FAIL_CLOSED, "sh", *ask])
        self._after = shlex.join(ask)

    @property
    def overrides(self) -> Json:
        """The settings that install the hooks."""
        hook = {"type": "command", "timeout": _TIMEOUT_SECONDS}
        return {
            "features.hooks": True,
            "hooks.PreToolUse": [
                {"hooks": [hook | {"command": self._before, "onFailure": "block"}]}
            ],
            "hooks.PostToolUse": [
                {"matcher": _WITHOUT_ITEMS, "hooks": [hook | {"command": self._after}]}
            ],
        }

    def trust(self, listed: HookList) -> Json:
        """The `hooks.state` that trusts our hooks and no others. Codex skips untrusted ones."""
        commands = (self._before, self._after)
        ours = [hook for group in listed.data for hook in group.hooks if hook.command in commands]
        if not any(hook.command == self._before for hook in ours):
            raise SelectionError(
                "this Codex does not load the host's hooks, so it cannot enforce the tool policy, "
                "a budget or os_sandbox; its managed requirements may forbid them"
            )
        return {hook.key: {"enabled": True, "trusted_hash": hook.current_hash} for hook in ours}

    def listen(self, tasks: Tasks) -> None:
        self._socket.listen(tasks, self._answer)

    def close(self) -> None:
        self._socket.close()

    async def _answer(self, connection: socket.socket) -> None:
        # If we close the connection without an answer, the hook takes that for a refusal.
        async with await UNIXSocketStream.from_socket(connection) as stream:
            with suppress(anyio.BrokenResourceError, msgspec.DecodeError):
                sent = bytearray()
                async for data in stream:
                    sent += data
                    if len(sent) > _MAX_INPUT_BYTES:
                        return
                verdict = await self._judge(msgspec.json.decode(sent, type=HookInput))
                answer = "allow" if verdict.allowed else f"deny:{verdict.reason or ''}"
                await stream.send(answer.encode(errors="replace"))
