"""The base of everything that crosses a wire."""

from typing import Any

import msgspec


class Record(msgspec.Struct, frozen=True, rename="camel"):
    """Immutable data whose JSON form has camelCase keys."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as plain Python values."""
        form: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return form
