"""Erasing what a node keeps of a session apart from its threads, if machines share the store."""

import tempfile
from pathlib import Path

from harness_host._chat_history import blank_out_noted, notes_path
from harness_host._scratch import remove_abandoned
from harness_host.store._interface import SessionStore
from harness_protocol import run_in_thread


async def erase_node_files(store: SessionStore, state_dir: Path, session: str) -> None:
    """Erase the typed lines that the session no longer has, and the folders of killed turns.

    Those folders hold a turn's attached files and its snapshot. Raises `OSError` or `StorageError`.
    """
    for parent in (state_dir / "scratch", Path(tempfile.gettempdir())):
        await run_in_thread(remove_abandoned, parent)
    if notes_path(state_dir, session).exists():
        await run_in_thread(blank_out_noted, state_dir, session, await messages_of(store, session))


async def messages_of(store: SessionStore, session: str) -> list[str]:
    """All that the user has said in a session, before its resets too."""
    entries = await store.transcript(session, archived=True)
    return [entry.text for entry in entries if entry.role == "user"]
