"""The requests that need only the host: each is one call of its public API."""

from typing import Any

from msgspec.structs import asdict

from harness_host import Host, Session
from harness_host.server import _messages as wire
from harness_protocol import Record
from harness_protocol.stdio.messages import Empty


async def query(host: Host, method: str, params: Any) -> Record:
    match method:
        case "session/list":
            return wire.Sessions(await host.sessions())
        case "session/search":
            return wire.Hits(await host.search(**asdict(params)))
        case "model/list":
            return wire.Models(await host.models())
        case "model/select":
            return host.select(**asdict(params))
        case "harness/list":
            return wire.Harnesses(await host.harnesses())
        case _:
            return await _query_session(host.session(params.session), method, params)


async def _query_session(session: Session, method: str, params: Any) -> Record:
    match method:
        case "session/status":
            return await session.status()
        case "session/transcript":
            return wire.Transcript(await session.transcript(archived=params.archived))
        case "session/setModel":
            await session.set_model(params.model)
            return Empty()
        case "session/interrupt":
            return wire.Found(await session.interrupt())
        case "session/reset":
            return wire.Found(await session.reset())
        case "session/delete":
            return wire.Found(await session.delete())
    raise NotImplementedError(method)
