"""`Remote`, the host as one remote caller may use it."""

from typing import Any

from msgspec.structs import asdict, replace

from harness_host import Host, Turn
from harness_host._errors import ForbiddenError
from harness_host.server import _messages as wire
from harness_host.server._queries import query
from harness_host.server._remote_messages import REMOTE_METHODS
from harness_protocol import Record


class Remote:
    """Confines a caller to the sessions whose keys begin with `prefix`."""

    def __init__(self, host: Host, prefix: str) -> None:
        self._host, self.prefix = host, prefix

    async def query(self, method: str, params: Any) -> Record:
        if method not in REMOTE_METHODS:
            raise ForbiddenError(f"a remote caller cannot use {method}")
        for field in ("session", "key"):
            key = getattr(params, field, None)
            if key is not None and not key.startswith(self.prefix):
                raise ForbiddenError(f"`{field}` must begin with {self.prefix!r}")
        if method.startswith("turn/") and method != "turn/submit":
            await self.turn(params.turn_id)
        if method in ("session/list", "session/usage"):
            params = replace(params, prefix=params.prefix or self.prefix)
        if method == "turn/submit":
            params = wire.SubmitParams(**asdict(params))
        return await query(self._host, method, params)

    async def turn(self, id: str) -> Turn:
        return await self._host.turn(id)
