"""Sessions, their turns, their transcripts and their bindings, on disk."""

from typing import TYPE_CHECKING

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
from harness_protocol._kit.exports import lazy_exports

if TYPE_CHECKING:
    from harness_host.store._by_number import Store
else:
    __getattr__ = lazy_exports(__name__, {"_by_number": ["Store"]})  # It imports all of SQLite's.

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
