"""What `/healthz` tells a load balancer."""

from contextlib import suppress
from typing import Literal

import anyio

from harness_host import Host
from harness_host.http._errors import stopping, takes_turns
from harness_protocol import Record
from harness_protocol.errors import StorageError

HEALTH_PATH = "/healthz"
_STORE_SECONDS = 5


class Health(Record, frozen=True):
    """The server takes requests, and its store answers."""

    status: Literal["ok"]


async def check_health(host: Host) -> Health:
    """Raise unless the host is open and can read its store. Anyone may ask, so say no more."""
    if not takes_turns(host):
        raise stopping()
    with suppress(StorageError), anyio.move_on_after(_STORE_SECONDS):
        await host._open_tracker().look("no such turn")
        return Health("ok")
    raise StorageError("the store cannot be read")
