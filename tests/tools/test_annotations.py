"""Tools as people write them, here with every annotation a string."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pydantic
import pytest

from harness_host import tool
from harness_host.testing import call
from harness_protocol.hooks import TurnContext
from tools.support import open_bench

pytestmark = pytest.mark.anyio


class Size(enum.Enum):
    BIG = "big"


class Box(TypedDict):
    size: Size


class Card(pydantic.BaseModel):
    number: str


@dataclass
class Cash:
    amount: pydantic.PositiveInt


@dataclass
class Voucher:
    code: str

    def __post_init__(self):
        self.value = {"FREE": 5}[self.code]


async def told(made, **arguments):
    async with open_bench(made) as bench:
        [text] = await bench.calls(call(made.name, **arguments), channel="irc")
    return text


@pytest.mark.parametrize(
    ("annotation", "given", "expected"),
    [
        ("Box", {"size": "big"}, "{'size': <Size.BIG: 'big'>}"),
        ("int", 3.0, "3"),
        ("int", 3.5, "Invalid arguments"),
        ("int", "3", "Invalid arguments"),
        ("Card | Cash", {"amount": 2}, "Cash(amount=2)"),
        ("Card | Voucher", {"number": "1"}, "Card(number='1')"),
        ("Cash", {"amount": -2}, "Invalid arguments"),
        ("list[pydantic.PositiveInt]", [1, 0], "Invalid arguments"),
        ("Annotated[int | None, pydantic.Field(le=5)]", 6, "Invalid arguments"),
        ("Annotated[str, pydantic.AfterValidator(str.upper)]", "a", "'A'"),
        ("pydantic.HttpUrl", "no address", "Invalid arguments"),
        ("Voucher", {"code": "FAKE"}, "Invalid arguments for show: KeyError"),
    ],
)
async def test_an_argument_is_converted_and_checked_as_its_type_says(annotation, given, expected):
    def show(value):
        return repr(value)

    show.__annotations__["value"] = annotation
    assert (await told(tool(show), value=given)).removeprefix("Not run: ").startswith(expected)


async def test_a_type_may_be_local():
    class Tone(enum.Enum):
        DRY = "dry"

    class Writer:
        @tool
        def draft(self, tone: Tone):
            return tone.name

    assert await told(Writer().draft, tone="dry") == "DRY"


async def test_an_object_may_be_a_tool_and_cls_an_argument():
    class Tagger:
        def __call__(self, cls: Size):
            return cls.name

    assert await told(tool(Tagger(), name="tag"), cls="big") == "BIG"


async def test_what_a_partial_binds_is_neither_shown_nor_replaceable():
    def orders(customer: str, database: dict, page: int = 1):
        return database[customer]

    mine = tool(functools.partial(orders, customer="ann", database={"ann": "hers", "bob": "his"}))
    assert list(mine.input_schema["properties"]) == ["page"]
    assert await told(mine) == "hers"
    assert "unknown field `customer`" in await told(mine, customer="bob")


async def test_an_annotated_context_is_still_hidden_and_a_default_of_none_takes_null():
    @tool
    def where(turn: Annotated[TurnContext, "Injected."], page: int = None):  # noqa: RUF013
        return f"{turn.channel} {page}"

    assert await told(where, page=None) == "irc None"


@pytest.mark.parametrize(
    ("parameters", "rest"),
    [
        ("Args:\n    a (int): The\n        a.\n\n", "Never do it twice."),
        ("Parameters\n----------\na, b : int\n    The a.\n\n", "Notes\n-----\nOnce."),
        (":param int a: The\n    a.\n", ":returns: Cents."),
    ],
)
def test_only_the_parameters_leave_the_description(parameters, rest):
    def do(a: int, b: int): ...

    do.__doc__ = f"Do.\n\n{parameters}{rest}"
    assert tool(do).description == f"Do.\n\n{rest}"
    assert tool(do).input_schema["properties"]["a"]["description"] == "The a."
