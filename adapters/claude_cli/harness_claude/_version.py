"""Which releases of the CLI we accept."""

from collections.abc import Sequence

import anyio

from harness_protocol import HarnessContext, HarnessSettings, HostError
from harness_protocol.transport import Connection, require_version

# The first release that can be told to take a prompt as plain text.
MIN_VERSION = "2.1.248"


def check_version(found: str | None, settings: HarnessSettings, program: str) -> str:
    version = require_version(found, MIN_VERSION, program=program)
    return require_version(version, settings.min_version or MIN_VERSION, program=program)


class VersionQuery(Connection):
    """Runs the CLI with `--version`, to explain a failed start.

    A release that is too old rejects our flags, or leaves its version out of the handshake.
    """

    def __init__(
        self, command: Sequence[str], *, context: HarnessContext, settings: HarnessSettings
    ) -> None:
        super().__init__("claude-cli", [*command, "--version"], context=context, settings=settings)
        self._said: list[bytes] = []
        self._ended = anyio.Event()

    async def ask(self) -> str | None:
        try:
            await self.start()
            with anyio.move_on_after(self.request_timeout):
                await self._ended.wait()
        finally:
            await self.aclose()
        return self._said[0].decode(errors="replace") if self._said else None

    def on_noise(self, line: bytes) -> None:
        if line.rstrip().endswith(b"(Claude Code)"):
            self._said = line.split()

    def on_close(self, failure: HostError) -> None:
        self._ended.set()
