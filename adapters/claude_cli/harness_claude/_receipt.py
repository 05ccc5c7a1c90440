"""Checking that a thread's file still has its conversation, before we rely on it.

The CLI says nothing when it cannot write that file, and resumes whatever part of it is left. So
each attempt leaves a receipt, which names the messages that the file must hold.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from harness_protocol import Binding

_SECTOR_BYTES = 512  # A disk writes this much whole, or not at all.


class Receipt(Struct, frozen=True, kw_only=True):
    """What the attempt with the id `revision` added to a thread.

    `messages` are the ids of its messages, in order. `tip` is the one to resume at, if we know it.
    `whole` is false if the transcript has something that the CLI never made into a message.
    """

    revision: str = ""
    messages: tuple[str, ...] = ()
    tip: str | None = None
    whole: bool = True


class Row(Struct, rename="camel", gc=False):
    """A line of a thread's file. Those that are messages have an id, and name the one before."""

    uuid: str | None = None
    parent_uuid: str | None = None


_decode_row = msgspec.json.Decoder(Row).decode


def binding_of(thread: str, tip: str | None = None) -> Binding:
    """`tip` is the last message of a turn that has ended, from which a branch can go on."""
    return Binding(thread, {"receipt": True, **({"point": tip} if tip else {})})


def binding_during(thread: str, earlier: Binding | None) -> Binding:
    """The binding while an attempt runs. The host need not store one that has not changed.

    The `earlier` one's point does no harm, since only a completed turn's binding is branched from.
    """
    if earlier is not None and earlier.thread == thread and has_receipt(earlier):
        return earlier
    return binding_of(thread)


def has_receipt(binding: Binding) -> bool:
    """A binding of an earlier release has a `tip` instead, or nothing."""
    return "receipt" in binding.data


def write_receipt(path: Path, receipt: Receipt) -> None:
    """A failure is ignored: without its receipt a thread is rebuilt, which loses nothing."""
    data = msgspec.json.encode(receipt)
    # Emptying the file first makes ext4 write it to the disk as soon as it is closed. But without
    # that, a power cut could leave a long receipt's start joined to the end of the one before.
    flags = os.O_WRONLY | os.O_CREAT | (os.O_TRUNC if len(data) > _SECTOR_BYTES else 0)
    with suppress(OSError), open(os.open(path, flags, 0o666), "wb") as file:
        file.write(data)
        file.truncate()


def read_receipt(path: Path, binding: Binding) -> Receipt | None:
    """The receipt of the binding's last attempt. None if it left none, as when its host died."""
    if not has_receipt(binding):
        tip = binding.data.get("tip")
        return Receipt(messages=(tip,) if tip else (), tip=tip)
    try:
        receipt = msgspec.json.decode(path.read_bytes(), type=Receipt)
    except (OSError, ValueError):
        return None
    return receipt if receipt.revision == binding.revision else None


def lacks_messages(home: Path, thread: str, receipt: Receipt) -> bool:
    """Whether the thread's file misses part of the receipt, or of what came before. This blocks.

    With no file in sight there is nothing to judge: the CLI itself refuses a thread that is gone.
    """
    if not (files := list(home.glob(f"projects/*/{thread}.jsonl"))):
        return False
    try:
        parents = {id: parent for file in files for id, parent in _read_parents(file).items()}
    except (OSError, ValueError, RecursionError):  # A line was cut short.
        return True
    for message in receipt.messages:
        id: str | None = message
        while id is not None:
            if id not in parents:
                return True
            parents[id], id = None, parents[id]  # No later walk needs to go past this one.
    return not receipt.whole


def _read_parents(file: Path) -> dict[str, str | None]:
    with file.open("rb") as lines:
        rows = (read_row(line) for line in lines if line.strip())
        return {row.uuid: row.parent_uuid for row in rows if row.uuid}


def read_row(line: bytes) -> Row:
    try:
        return _decode_row(line)
    except msgspec.DecodeError:
        import json  # Unlike msgspec, it takes the lone surrogates that JavaScript writes.

        return msgspec.convert(json.loads(line), Row)
