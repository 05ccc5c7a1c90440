"""What every adapter reuses to talk to a program: the child, the JSON-RPC peer and the pool."""

from harness_protocol._child import Child
from harness_protocol._connection import Connection
from harness_protocol._installed import configured_support, is_installed
from harness_protocol._jsonrpc import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    REQUEST_CANCELLED,
    Dialect,
    Envelope,
    Fault,
    RequestId,
    RpcError,
    decode,
)
from harness_protocol._lines import LinePipe
from harness_protocol._peer import Peer
from harness_protocol._pool import Pool
from harness_protocol._version import require_version, version_key

__all__ = [
    "INTERNAL_ERROR",
    "INVALID_PARAMS",
    "INVALID_REQUEST",
    "METHOD_NOT_FOUND",
    "REQUEST_CANCELLED",
    "Child",
    "Connection",
    "Dialect",
    "Envelope",
    "Fault",
    "LinePipe",
    "Peer",
    "Pool",
    "RequestId",
    "RpcError",
    "configured_support",
    "decode",
    "is_installed",
    "require_version",
    "version_key",
]
