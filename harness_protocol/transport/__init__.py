"""What every adapter reuses to talk to a program: the child, the JSON-RPC peer and the pool."""

from harness_protocol._contract.playback import Playback
from harness_protocol._kit.watchdog import Watchdog
from harness_protocol.transport._bubblewrap import sandbox_problem
from harness_protocol.transport._child import Child, inherited_environment
from harness_protocol.transport._connection import Connection
from harness_protocol.transport._jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    REQUEST_CANCELLED,
    Dialect,
    Envelope,
    Fault,
    Lane,
    Peer,
    RequestId,
    RpcError,
    decode,
)
from harness_protocol.transport._lines import LinePipe
from harness_protocol.transport._notices import ChildWarnings, Notices
from harness_protocol.transport._origin import Origin
from harness_protocol.transport._pool import Pool
from harness_protocol.transport._private import key_files, state_roots
from harness_protocol.transport._programs import (
    configured_support,
    is_installed,
    require_version,
    version_key,
)
from harness_protocol.transport._recording import Head, ReplayRules, Wiretap
from harness_protocol.transport._socket import PrivateSocket
from harness_protocol.transport._start import request_at_start

__all__ = [
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "REQUEST_CANCELLED",
    "Child",
    "ChildWarnings",
    "Connection",
    "Dialect",
    "Envelope",
    "Fault",
    "Head",
    "Lane",
    "LinePipe",
    "Notices",
    "Origin",
    "Peer",
    "Playback",
    "Pool",
    "PrivateSocket",
    "ReplayRules",
    "RequestId",
    "RpcError",
    "Watchdog",
    "Wiretap",
    "configured_support",
    "decode",
    "inherited_environment",
    "is_installed",
    "key_files",
    "request_at_start",
    "require_version",
    "sandbox_problem",
    "state_roots",
    "version_key",
]
