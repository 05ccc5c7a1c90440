"""Consent for calls that a parked turn could not make, and that its model must make again."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from msgspec.structs import replace

from harness_host.turns._masking import masked
from harness_protocol import Approval, Secrets


class Grants:
    """The `unused` grants of one turn. Each is a hash of an action, and serves exactly one call.

    `store` commits `unused`.
    """

    def __init__(
        self, unused: Iterable[str], secrets: Secrets, store: Callable[[], Awaitable[None]]
    ) -> None:
        self.unused, self._secrets, self.store = list(unused), secrets, store
        self._given: dict[str | None, list[str]] = {}

    async def use(self, approval: Approval) -> bool:
        """Use up a grant for exactly this action, if there is one."""
        if not self.unused or (action := _hash(approval)) not in self.unused:
            return False
        self.unused.remove(action)
        await self.store()
        return True

    def note_given(self, approval: Approval) -> None:
        if approval.item_id is not None:
            self._given.setdefault(approval.item_id, []).extend(self._storable(approval))

    def asked_by(self, approval: Approval, *, is_held: bool) -> tuple[str, ...]:
        """The grants that a late yes gives. `is_held` says that none of the call has run.

        A call can need two approvals in a row. If it is made again, it needs the first again too.
        """
        earlier = self._given.get(approval.item_id, []) if is_held else []
        return (*earlier, *self._storable(approval))

    def _storable(self, approval: Approval) -> list[str]:
        """A secret answer can be as short as a PIN, which its hash would give away."""
        keys_only = Secrets(self._secrets)
        has_answer = _hash(masked(approval, self._secrets)) != _hash(masked(approval, keys_only))
        return [] if has_answer else [_hash(approval)]


def _hash(approval: Approval) -> str:
    action = replace(approval, reason=None, item_id=None)
    return hashlib.sha256(msgspec.json.encode(action, order="sorted")).hexdigest()
