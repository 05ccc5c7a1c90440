"""`Record`, the base class of all data that is sent as JSON."""

from typing import Any

import msgspec


class Record(msgspec.Struct, frozen=True, rename="camel"):
    """Immutable data whose JSON form has camelCase keys."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, as plain Python values."""
        form: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self, enc_hook=_plain))
        return form


def _plain(value: Any) -> object:
    """Encode a value that msgspec cannot, such as a structured answer's pydantic model or path."""
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)
