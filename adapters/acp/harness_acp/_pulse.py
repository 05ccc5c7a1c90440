"""Whether an agent is alive. ACP has no ping, so we call a method that no agent has."""

from contextlib import suppress

import anyio

from harness_protocol import HostError
from harness_protocol.errors import StalledError
from harness_protocol.transport import Connection, RpcError

_PING = "_harness_host/ping"
# An agent should refuse an unknown method. One that ignores it gets this many request timeouts.
_PATIENCE_IF_IGNORED = 10
_LAST_LOOK_SECONDS = 0.05


class Pulse:
    """`answers` says that the agent has answered a ping."""

    def __init__(self, agent: Connection) -> None:
        self._agent = agent
        self.answers = False

    async def ping(self) -> None:
        """Return when the agent answers or is gone, which may be never."""
        with suppress(HostError):
            with suppress(RpcError):
                await self._agent.request(_PING, {}, object, lane="waiting")
            self.answers = True

    async def probe(self) -> None:
        """Ping, and fail the connection if nothing at all comes back."""
        agent, sent_at = self._agent, anyio.current_time()
        patience = agent.request_timeout * (1 if self.answers else _PATIENCE_IF_IGNORED)
        with anyio.move_on_after(patience):
            await self.ping()
            return
        await anyio.sleep(_LAST_LOOK_SECONDS)  # Our own loop may have been the one that stalled.
        if agent.read_at <= sent_at:
            agent.fail(
                StalledError(
                    f"{agent.name} did not answer a probe within {patience:g} s; if it is only "
                    f"slow, raise harnesses.{agent.harness}.requestTimeoutSeconds"
                )
            )
