"""Known secrets, and their removal from whatever is logged, raised or stored."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

MASK = "[redacted]"
# Local servers take keys such as "x" or "ollama". Masking those would only garble text.
_SHORTEST_KEY = 8
_SECRET_NAME = re.compile("key|token|secret|passw|credential|auth|cookie", re.IGNORECASE)


class Secrets:
    """Values that must not appear in text that leaves the host."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()
        self._longest_first: list[str] = []

    def add(self, key: str | None) -> None:
        if key and len(key) >= _SHORTEST_KEY and key not in self._uses:
            self._change([key], +1)

    def add_named(self, values: Mapping[str, str]) -> None:
        """Add those variables or headers whose names sound secret."""
        for name, value in values.items():
            if _SECRET_NAME.search(name):
                self.add(value.removeprefix("Bearer "))

    @contextmanager
    def holding(self, values: Iterable[str]) -> Iterator[None]:
        """Mask values of any length, such as a PIN, until the block ends."""
        held = [value for value in values if value]
        self._change(held, +1)
        try:
            yield
        finally:
            self._change(held, -1)

    def redact(self, text: str) -> str:
        for secret in self._longest_first:
            text = text.replace(secret, MASK)
        return text

    def redact_json(self, value: Any) -> Any:
        """A copy of plain JSON data with every string value redacted."""
        if isinstance(value, str):
            return self.redact(value)
        if isinstance(value, dict):
            return {key: self.redact_json(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.redact_json(item) for item in value]
        return value

    def _change(self, values: list[str], by: int) -> None:
        for value in values:
            self._uses[value] += by
        self._uses = +self._uses
        self._longest_first = sorted(self._uses, key=len, reverse=True)
