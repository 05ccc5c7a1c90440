"""Decoding plain data into the config's types, knowing the place of every value.

msgspec alone would skip unknown keys, and its errors leave out the keys of a mapping.
"""

import json
import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from msgspec import inspect

from harness_host.config._keys import names_skills, refuse_mistaken_key, refuse_restrictions
from harness_host.config._paths import split_command
from harness_host.config._places import Place, mistake, suggest
from harness_host.config._shape import RuntimePin

T = TypeVar("T")

_VARIABLE = re.compile(r"\$(\$?)\{([A-Z_][A-Z0-9_]*)\}")
# Inspecting the types takes longer than decoding a config.
_type_info: Callable[[Any], inspect.Type] = cache(inspect.type_info)
_TEXT = inspect.StrType()
_NOUNS: dict[type[inspect.Type], tuple[tuple[type, ...], str]] = {
    inspect.StructType: ((dict,), "an object"),
    inspect.DictType: ((dict,), "an object"),
    inspect.VarTupleType: ((list,), "a list"),
    inspect.StrType: ((str,), "a string in quotes"),
    inspect.LiteralType: ((str,), "a string in quotes"),
    inspect.BoolType: ((bool,), "true or false, without quotes"),
    inspect.IntType: ((int, float), "a whole number, without quotes"),
    inspect.FloatType: ((int, float), "a number, without quotes"),
}


class Decoder:
    """Decodes one config, and expands the variables in it.

    `unused` collects the places of the keys that it ignores. `unresolved` collects the values that
    it cannot resolve, such as an unset variable. Those become errors only when something needs
    them.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.unused: list[Place] = []
        self.unresolved: dict[Place, str] = {}

    def decode(self, value: Any, section: type[T], place: Place = ()) -> T:
        decoded: T = self._value(value, _type_info(section), place)
        return decoded

    def _value(self, value: Any, expected: inspect.Type, place: Place) -> Any:
        if isinstance(expected, inspect.AnyType):
            return self._anything(value, place)
        options = expected.types if isinstance(expected, inspect.UnionType) else (expected,)
        if isinstance(value, dict) and {"source", "id"} <= value.keys() and _TEXT in options:
            value = self._secret_ref(value, place)
        match _fitting(value, options, place):
            case inspect.StructType() as section:
                return self._section(value, section, place)
            case inspect.DictType() as mapping:
                return self._mapping(value, mapping, place)
            case inspect.VarTupleType(item_type=item):
                return tuple(self._value(v, item, (*place, i)) for i, v in enumerate(value))
            case inspect.LiteralType(values=words):
                return self._word(value, words, place)
            case inspect.Metadata():
                return self._expand(value, place).strip().lower()
            case inspect.StrType():
                return self._expand(value, place)
            case inspect.IntType() | inspect.FloatType() as number:
                return _number(value, number, place)
        return value

    def _section(self, written: dict[str, Any], section: inspect.StructType, place: Place) -> Any:
        refuse_restrictions(section.cls, written, place)
        fields = {field.encode_name: field for field in section.fields}
        values = {}
        for key, value in written.items():
            here = (*place, key)
            if key not in fields:
                refuse_mistaken_key(section.cls, fields, here, value)
                self.unused.append(here)
            elif names_skills(section.cls, key, value, self.folder):
                self.unused.append(here)
            elif value is not None:
                if key in ("command", "launcher") and isinstance(value, str):
                    value = split_command(value, self.folder, here)
                values[fields[key].name] = self._value(value, fields[key].type, here)
        for key, field in fields.items():
            if field.required and field.name not in values:
                raise mistake(place, f"it needs the key {key!r}")
        return section.cls(**values)

    def _mapping(self, written: dict[str, Any], mapping: inspect.DictType, place: Place) -> Any:
        found = {}
        for spelt, value in written.items():
            key = spelt.strip().lower() if isinstance(mapping.key_type, inspect.Metadata) else spelt
            if key in found:
                raise mistake((*place, spelt), f"duplicate of {key!r}; merge the two into one")
            if isinstance(mapping.value_type, inspect.StrType) and isinstance(value, int):
                value = json.dumps(value)  # As in env: {PORT: 8080, DEBUG: true}.
            found[key] = self._value(value, mapping.value_type, (*place, key))
        return found

    def _word(self, written: str, words: tuple[Any, ...], place: Place) -> str:
        if (word := self._expand(written, place).strip().lower()) not in words:
            unset = self.unresolved.get(place)
            raise mistake(place, unset or f"unknown value; {suggest(word, words)}")
        return word

    def _anything(self, value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            return {key: self._anything(item, (*place, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [self._anything(item, (*place, index)) for index, item in enumerate(value)]
        return self._expand(value, place) if isinstance(value, str) else value

    def _secret_ref(self, ref: dict[str, Any], place: Place) -> str:
        """Turn OpenClaw's secret reference, `{source, provider, id}`, into a `${NAME}` string."""
        if ref["source"] == "env" and _VARIABLE.fullmatch(variable := f"${{{ref['id']}}}"):
            return variable
        self.unresolved[place] = 'only secrets from the environment can be read; write "${NAME}"'
        return ""

    def _expand(self, text: str, place: Place) -> str:
        def replace(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if escaped:
                return match[0][1:]
            if not (value := os.environ.get(name)):
                self.unresolved[place] = f"the variable {name} is unset or empty; export it"
            return value or match[0]

        return _VARIABLE.sub(replace, text)


def _fitting(value: Any, options: tuple[inspect.Type, ...], place: Place) -> inspect.Type:
    """The member of a union that has the value's JSON type."""
    nouns = []
    for option in options:
        bare = option.type if isinstance(option, inspect.Metadata) else option
        if type(bare) in _NOUNS:
            types, noun = _NOUNS[type(bare)]
            if isinstance(value, types) and isinstance(value, bool) == (bool in types):
                return option
            is_pin = isinstance(bare, inspect.StructType) and bare.cls is RuntimePin
            nouns.append(f'{noun}, as in {{ id: "codex" }}' if is_pin else noun)
    raise mistake(place, f"expected {' or '.join(nouns)}")


def _number(value: float, number: inspect.IntType | inspect.FloatType, place: Place) -> float:
    if not abs(value) < 2**53:
        raise mistake(place, "expected a finite number of a sensible size")
    if number.ge is not None and value < number.ge:
        raise mistake(place, f"it must be at least {number.ge:g}")
    if number.gt is not None and value <= number.gt:
        raise mistake(place, f"it must be more than {number.gt:g}")
    if number.le is not None and value > number.le:
        raise mistake(place, f"it must be at most {number.le:g}")
    if isinstance(number, inspect.FloatType):
        return value
    if value % 1:
        raise mistake(place, "expected a whole number")
    return int(value)
