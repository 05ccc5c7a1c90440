"""Telling the user what a turn waits for, so that a command never sits there in silence."""

from contextlib import suppress

import anyio

from harness_host import ApprovalRequest, Host, InputRequest, Turn
from harness_host.cli._print import print_line, print_note, print_warning
from harness_host.cli._progress import Progress
from harness_host.cli._request_text import describe_with_commands
from harness_host.turns._tracker import NO_WORKER
from harness_protocol.errors import HostError, StorageError

_LOOK_SECONDS = 0.5
_LABELS = {"queued": "Queued", "waiting": "Waiting for an answer"}


async def requests_of(
    host: Host, turn_id: str, session: str | None
) -> list[ApprovalRequest | InputRequest]:
    """A turn's open requests."""
    return [request for request in await host.requests(session) if request.turn_id == turn_id]


async def warn_if_no_worker(host: Host, turn_id: str) -> None:
    with suppress(HostError):  # The command has done its job, and must not seem to have failed.
        if (await (await host.turn(turn_id)).status()).waits_for == NO_WORKER:
            print_warning(f"turn {turn_id} waits for {NO_WORKER}")


class WaitNotes:
    """Says on stderr why one turn is queued, and with `tells_requests` how to answer its requests.

    It asks the host and does not go by events, since a request in the log may have been answered
    long ago, and no event says that a worker has gone. It prints only while it holds `floor`.
    """

    def __init__(
        self, host: Host, turn: Turn, progress: Progress, floor: anyio.Lock, *, tells_requests: bool
    ) -> None:
        self._host, self._turn, self._progress, self._floor = host, turn, progress, floor
        self._tells_requests = tells_requests
        self._told: set[str] = set()
        self._reason: str | None = None

    async def keep_telling(self) -> None:
        """Look at the turn now and then, until cancelled."""
        while True:
            await anyio.sleep(_LOOK_SECONDS)
            await self.tell()

    async def tell(self, request_id: str | None = None) -> None:
        """Say what is new. With `request_id`, leave the turn's other requests for later."""
        async with self._floor:
            try:
                status, requests = await self._turn.status(), []
                if self._tells_requests and status.state == "waiting":
                    requests = await requests_of(self._host, status.id, status.session)
            except StorageError:  # A note is no reason to stop a turn.
                return
            reason = status.waits_for if status.state == "queued" else None
            if reason and reason != self._reason:
                self._progress.make_room()
                print_note(f"Turn {status.id} waits for {reason}.")
            self._reason = reason
            for request in requests:
                if request.id not in self._told and request_id in (None, request.id):
                    self._tell_request(request)
            self._progress.waiting(_LABELS.get(status.state))

    def _tell_request(self, request: ApprovalRequest | InputRequest) -> None:
        self._told.add(request.id)
        self._progress.make_room()
        for line in describe_with_commands(request, fd=2):
            print_line(line, err=True)
