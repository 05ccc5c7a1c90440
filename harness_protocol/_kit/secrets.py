"""Known secrets, and their removal from whatever is logged, raised or stored."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgspec

from harness_protocol._kit.plain import map_json

MASK = "[redacted]"
# Local servers take keys such as "x" or "ollama". Masking those would only garble text.
_SHORTEST_KEY = 8
_MOST_TENANT_KEYS = 1024
_SECRET_NAME = re.compile(
    "(key(?!board)|token(?!izer)|secret|passw|credential|auth(?!or(?!iz))|cookie)"
    "(?!.*_(file|path|dir|sock)$)",
    re.IGNORECASE,
)


class Secrets:
    """The values to mask in any text that leaves the host.

    A key, given to `add`, is masked from then on. A value given to `holding` is masked only while
    that block lasts.

    An instance made from a `wider` one shares its keys. A held value is masked by the instance that
    holds it and by the wider one, but by no other, so that one session's PIN does not garble the
    text of another session. So is a tenant's key, of which the wider one keeps only the latest, or
    masking would slow down with every tenant that a host has ever served.
    """

    def __init__(self, wider: "Secrets | None" = None) -> None:
        self._wider = wider
        self._keys: list[str] = wider._keys if wider else []
        self._held: list[str] = []
        self._tenant_keys: dict[str, None] = {}  # The latest is last.

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to mask at present, as with a login or a local model."""
        return not (self._keys or self._held or self._tenant_keys)

    def add(self, key: str | None, *, of_tenant: bool = False) -> None:
        """`of_tenant` is for a key that came with one turn. It stays so if it is added again."""
        if not key or len(key) < _SHORTEST_KEY or key in self._keys:
            return
        if of_tenant or key in self._tenant_keys:
            for holder in filter(None, (self, self._wider)):
                holder._add_tenant_key(key)
        else:
            _insert(self._keys, key)

    def add_named(self, values: Mapping[str, str], *, of_tenant: bool = False) -> None:
        """Add those variables or headers whose names sound secret."""
        for name, value in values.items():
            if _SECRET_NAME.search(name):
                self.add(value.removeprefix("Bearer "), of_tenant=of_tenant)

    @contextmanager
    def holding(self, values: Iterable[str]) -> Iterator[None]:
        """Mask values of any length, such as a PIN, until the block ends."""
        with ExitStack() as stack:
            for value in filter(None, values):
                for holder in filter(None, (self, self._wider)):
                    _insert(holder._held, value)
                    stack.callback(holder._held.remove, value)
            yield

    def redact(self, text: str) -> str:
        for secret in self._all():
            text = text.replace(secret, MASK)
        return text

    def unfinished(self, text: str) -> int:
        """How many of the text's last characters could be the start of a secret."""
        longest = 0
        for secret in self._all():
            at = text.find(secret[0], max(len(text) - len(secret) + 1, 0))
            while at >= 0 and not secret.startswith(text[at:]):
                at = text.find(secret[0], at + 1)
            longest = max(longest, len(text) - at if at >= 0 else 0)
        return longest

    def redact_json(self, value: Any) -> Any:
        """Plain JSON data with every string and key redacted. The original is never changed."""
        # A search of the encoded data is far quicker than a walk, and seldom finds anything.
        with suppress(TypeError, ValueError, RecursionError):
            encoded = msgspec.json.encode(value)
            secrets = (msgspec.json.encode(secret)[1:-1] for secret in self._all())
            if not any(secret in encoded for secret in secrets):
                return value
        return map_json(value, self._redact_leaf, self._redact_key)

    def _all(self) -> Iterable[str]:
        if not self._tenant_keys:
            return (*self._keys, *self._held)
        return sorted((*self._keys, *self._tenant_keys, *self._held), key=len, reverse=True)

    def _add_tenant_key(self, key: str) -> None:
        self._tenant_keys.pop(key, None)
        self._tenant_keys[key] = None
        if len(self._tenant_keys) > _MOST_TENANT_KEYS:
            del self._tenant_keys[next(iter(self._tenant_keys))]

    def _redact_leaf(self, value: object) -> object:
        return self.redact(value) if isinstance(value, str) else value

    def _redact_key(self, key: object) -> object:
        # Held values are left alone here: a one-letter answer would garble the names of fields.
        for secret in (*self._keys, *self._tenant_keys):
            key = key.replace(secret, MASK) if isinstance(key, str) else key
        return key


def _insert(secrets: list[str], secret: str) -> None:
    """Add a secret, keeping the longest first, since one secret may contain another."""
    secrets.append(secret)
    secrets.sort(key=len, reverse=True)
