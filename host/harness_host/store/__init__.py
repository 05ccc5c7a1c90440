"""Sessions, their transcripts and their bindings, on disk."""

from harness_host.store._records import (
    History,
    SearchHit,
    SessionInfo,
    SessionState,
    StoredBinding,
    TranscriptEntry,
)
from harness_host.store._store import Store

__all__ = [
    "History",
    "SearchHit",
    "SessionInfo",
    "SessionState",
    "Store",
    "StoredBinding",
    "TranscriptEntry",
]
