"""Sessions, their turns, their transcripts and their bindings, on disk."""

from harness_host.store._by_number import Store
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
