"""Whether an agent is alive. ACP has no ping, so we call a method that no agent has.

An agent should answer that with an error. Yet a healthy one may ignore it, or read nothing while
it works, so what its silence means depends on what it has shown that it can do.
"""

from contextlib import suppress

import anyio

from harness_protocol import HostError
from harness_protocol.errors import StalledError
from harness_protocol.transport import Connection, RpcError

PING = "_harness_host/ping"
# How many request timeouts we wait for an agent that has only ever answered between jobs.
SERIAL_PATIENCE = 10
_OVERLAP_SECONDS = 0.05


class Pulse:
    """`job` stands for what the agent is working on. Replace it whenever that changes."""

    def __init__(self, agent: Connection) -> None:
        self._agent = agent
        self.job: object = None
        self.answers = False
        self._answers_at_work = False

    async def ping(self) -> None:
        """Return when the agent answers or is gone, which may be never."""
        job = self.job
        with suppress(HostError):
            with suppress(RpcError):
                await self._agent.request(PING, {}, object, lane="waiting")
            self.answers = True
            if job is not None:
                await anyio.sleep(_OVERLAP_SECONDS)  # The job's reply may have come with this one.
                self._answers_at_work |= self.job is job

    async def probe(self, *, tool_running: bool) -> None:
        """Ping, and fail the connection if silence cannot be explained."""
        agent, sent_at = self._agent, anyio.current_time()
        patience = agent.request_timeout * (1 if self._answers_at_work else SERIAL_PATIENCE)
        with anyio.move_on_after(patience):
            await self.ping()
            return
        await anyio.sleep(_OVERLAP_SECONDS)  # Our own loop may have been the one that stalled.
        should_answer = self._answers_at_work or (self.answers and not tool_running)
        if should_answer and agent.read_at <= sent_at:
            agent.fail(
                StalledError(
                    f"{agent.name} did not answer a probe within {patience:g} s; if it is only "
                    f"slow, raise harnesses.{agent.harness}.requestTimeoutSeconds"
                )
            )
