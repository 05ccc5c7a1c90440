"""Sessions, their transcripts and their bindings, on disk."""

from harness_host.store._records import (
    Erasure,
    History,
    Omission,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_host.store._store import Store

__all__ = [
    "Erasure",
    "History",
    "Omission",
    "SearchHit",
    "SessionInfo",
    "SessionState",
    "Store",
    "StoredBinding",
    "TranscriptEntry",
]
