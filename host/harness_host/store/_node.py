"""The identity of a state directory, for a store that many machines share."""

import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

from harness_protocol.errors import StorageError


def node_id(state_dir: Path) -> str:
    """The random id of a state directory, which is made at the first call. Raises `StorageError`.

    Native threads are files in that directory, so the store notes which node has each of them.
    """
    path = state_dir / "node-id"
    try:
        if not path.exists():
            _create(path)
        id = path.read_text("ascii", "replace").strip()
    except OSError as error:
        raise StorageError(
            f"cannot write in the state directory {state_dir}: {error.strerror}; "
            "mend that, or set HARNESS_HOST_HOME to another directory"
        ) from None
    if not re.fullmatch("[0-9a-f]{16}", id):
        raise StorageError(f"{path} is damaged; remove it, and this machine gets a new id")
    return id


def _create(path: Path) -> None:
    """Make the file appear whole. If several processes do this at once, the first one wins."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}-") as draft:
        print(os.urandom(8).hex(), file=draft, flush=True)
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            os.link(draft.name, path)
