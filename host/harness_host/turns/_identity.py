"""What tells turns apart. The store gets hashes, which leave no text to erase."""

import hashlib
import os
import re

from msgspec.structs import replace

from harness_host._features import FEATURES
from harness_host._handlers import Handlers
from harness_host._spec import TurnSettings, TurnSpec
from harness_host.store._turn_records import COMPACTION, NewTurn

_KEY_OF_HASHES = re.compile("hashes:([0-9a-f]{32}):([0-9a-f]{96})")


def new_id() -> str:
    return os.urandom(8).hex()


def terms(spec: TurnSpec, handlers: Handlers) -> tuple[object, ...]:
    """What two turns must have in common for one to be steered into the other."""
    output = spec.output_schema, handlers.output_type
    place = spec.agent, spec.model, spec.runtime, spec.workspace, spec.access
    # With none of these given, the terms match those of a turn that an older release stored.
    given = ((name, value) for name in FEATURES if (value := getattr(spec, name)) is not None)
    budgets = (spec.remote.max_tokens, spec.remote.max_tool_calls) if spec.remote else (None, None)
    return spec.kind, *place, output, *given, *(() if budgets == (None, None) else budgets)


def terms_of(spec: TurnSpec, handlers: Handlers) -> str:
    """The `terms`, for comparing with those of another process. The spec has been checked."""
    return COMPACTION if spec.kind == "compact" else _hash(ascii(terms(spec, handlers)).encode())


def identified(turn: NewTurn, settings: TurnSettings) -> NewTurn:
    """The turn with the hashes of its idempotency key and its message, if it has such a key."""
    if (key := settings.spec.idempotency_key) is None:
        return turn
    if hashes := _KEY_OF_HASHES.fullmatch(key):
        return replace(turn, idempotency=hashes[1], digest=hashes[2])
    message = (settings.spec.prompt.encode(), *(media.data for media in settings.media))
    return replace(turn, idempotency=_hash(key.encode()), digest=_hash(key.encode(), *message))


def key_of_hashes(idempotency: str, digest: str) -> str:
    """An idempotency key that gives a turn these two hashes, which are in hexadecimal.

    With it, a front can know a turn again by the `digest` of its `RecentTurn`.
    """
    return f"hashes:{idempotency}:{digest}"


def _hash(*parts: bytes) -> str:
    digest = hashlib.blake2b(digest_size=16)
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.hexdigest()
