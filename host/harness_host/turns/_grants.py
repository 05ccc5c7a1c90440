"""Consent that outlasts its request: for a call that must be made again, or for a whole session."""

import hashlib
from collections.abc import Awaitable, Callable, Iterable

import msgspec
from msgspec import UNSET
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
        return [_hash(approval)] if may_store_hash(approval, self._secrets) else []


def may_store_hash(approval: Approval, secrets: Secrets) -> bool:
    """A secret answer can be as short as a PIN, which its hash would give away."""
    return masked(approval, secrets) == masked(approval, Secrets(secrets))


def action_of(approval: Approval, is_host_call: bool, place: tuple[str, ...]) -> str:
    """The hash that two calls share if they are identical, and so if `ALWAYS` allows both.

    `place` is the workspace, the access and any launcher, since the same command means another
    thing elsewhere.
    """
    arguments, reason = dict(approval.arguments), approval.reason
    if approval.command is not None:
        arguments.pop("description", None)  # The model's own words for the command.
    # Otherwise the reason may be all that tells one action from another, as for an MCP server's.
    if is_host_call or approval.command or approval.diff:
        reason = None
    action = replace(approval, arguments=arguments, reason=reason, item_id=None, changes=UNSET)
    return _digest((action, is_host_call, place))


def _hash(approval: Approval) -> str:
    return _digest(replace(approval, reason=None, item_id=None, changes=UNSET))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="sorted")).hexdigest()
