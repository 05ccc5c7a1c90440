"""The host's greeting, and its reasons to refuse a harness."""

import msgspec
from msgspec import Raw

from harness_protocol._about import __version__
from harness_protocol._connection import Connection
from harness_protocol._jsonrpc import RpcError, decode
from harness_protocol._version import require_version
from harness_protocol.errors import HandshakeError
from harness_protocol.stdio import messages as wire


class _Versions(msgspec.Struct, rename="camel"):
    """Read ahead of the rest, which another protocol version may spell differently."""

    protocol_version: object = None
    version: object = None


async def greet(child: Connection) -> wire.InitializeResult:
    """Agree on the protocol version, and refuse a harness that is too old or has no version."""
    host = f"harness-host {__version__} speaks protocol version {wire.PROTOCOL_VERSION}"
    params = wire.InitializeParams(
        protocol_versions=(wire.PROTOCOL_VERSION,),
        host=wire.Program("harness-host", __version__),
        state_dir=str(child.context.state_dir),
    )
    try:
        reply = await child.request("initialize", params, Raw)
    except RpcError as error:
        raise HandshakeError(f"{child.name} refused initialize ({error}); {host}") from None
    what = f"the response of {child.name} to initialize"
    said = decode(reply, _Versions, what=what)
    if said.protocol_version != wire.PROTOCOL_VERSION:
        chose = "no" if said.protocol_version is None else f"{said.protocol_version!r:.40} as its"
        raise HandshakeError(f"{child.name} gave {chose} `protocolVersion`, but {host}")
    if floor := child.settings.min_version:
        require_version(str(said.version) if said.version else None, floor, program=child.name)
    elif not said.version:
        raise HandshakeError(f"{child.name} reports no `version`; {host}, which requires one")
    hello = decode(reply, wire.InitializeResult, what=what)
    if hello.contract.turns_per_child < 1:
        raise HandshakeError(f"{what} is malformed: `contract.turnsPerChild` must be at least 1")
    return hello
