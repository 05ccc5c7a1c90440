import contextvars
import datetime
import functools
import subprocess
import sys
import threading
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import anyio
import msgspec
import pydantic
import pytest

from embedded.support import PNG
from harness_host import tool
from harness_host.errors import ConfigError
from harness_host.testing import call, together
from harness_protocol import Media, ToolResult
from harness_protocol.hooks import TurnContext
from tools.support import open_bench

pytestmark = pytest.mark.anyio


@dataclass
class Seat:
    row: int


class Guest(pydantic.BaseModel):
    name: str


@tool
def book(
    day: datetime.date,
    seats: "list[Seat]",
    guest: Guest | None = None,
    meal: Literal["fish", "veg"] = "veg",
    bags: Annotated[int, "How many bags.", msgspec.Meta(ge=0)] = 1,
) -> str:
    """Book a flight.

    Args:
        day: The day of
            departure.
    """
    return repr((day, seats, guest, meal, bags))


def test_the_schema_comes_from_the_signature_and_the_docstring():
    properties = book.input_schema["properties"]
    assert (book.name, book.description) == ("book", "Book a flight.")
    assert book.input_schema["required"] == ["day", "seats"]
    assert properties["day"]["description"] == "The day of departure."
    assert properties["meal"] == {"type": "string", "enum": ["fish", "veg"], "default": "veg"}
    assert (properties["bags"]["description"], properties["bags"]["minimum"]) == (
        "How many bags.",
        0,
    )


@pytest.mark.parametrize(
    "docstring", ["Do.\n\n:param a: The a.", "Do.\n\nParameters\n----------\na : int\n    The a."]
)
def test_sphinx_and_numpy_docstrings_are_read(docstring):
    def do(a: int): ...

    do.__doc__ = docstring
    assert tool(do).input_schema["properties"]["a"]["description"] == "The a."


def test_a_pydantic_field_gives_bounds_and_a_description():
    def page(size: Annotated[int, pydantic.Field(le=50, description="Rows.")]): ...

    expected = {"type": "integer", "maximum": 50, "description": "Rows."}
    assert tool(page).input_schema["properties"]["size"] == expected


async def test_arguments_arrive_as_their_types():
    async with open_bench(book) as bench:
        step = call("book", day="2030-01-02", seats=[{"row": 3}], guest={"name": "A"})
        [told] = await bench.calls(step)
    assert told == book(datetime.date(2030, 1, 2), [Seat(3)], Guest(name="A"))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"seats": [{"row": "x"}]}, "seats[0].row"),
        ({}, "seats"),
        ({"seats": [], "pets": 1}, "pets"),
        ({"seats": [], "guest": {}}, "guest"),
        ({"seats": [], "bags": -1}, "bags"),
    ],
)
async def test_a_bad_argument_is_named(arguments, named):
    async with open_bench(book) as bench:
        [told] = await bench.calls(call("book", day="2030-01-02", **arguments))
    assert "Invalid arguments" in told
    assert named in told


async def test_the_context_is_given_and_cannot_be_forged(workspace):
    @tool
    async def where(turn: TurnContext):
        return f"{turn.channel} {turn.workspace}"

    async with open_bench(where) as bench:
        steps = [call("where"), call("where", turn={})]
        real, forged = await bench.calls(*steps, channel="irc", workspace=workspace)
    assert bench.request.tools["where"]["properties"] == {}
    assert (real, "unknown field" in forged) == (f"irc {workspace}", True)


async def test_methods_partials_and_wrapped_functions_are_tools():
    class Till:
        def __init__(self, cash):
            self.cash = cash

        @tool
        def add(self, amount: int):
            return self.cash + amount

        async def count(self):
            return self.cash

    async def scale(factor: int, n: int):
        return factor * n

    @functools.wraps(scale)
    def logged(**arguments):
        return scale(**arguments)

    tools = [Till(10).add, tool(Till(20).count), tool(functools.partial(scale, 3))]
    async with open_bench(*tools, tool(logged, name="logged")) as bench:
        steps = [call("add", amount=1), call("count"), call("scale", n=2)]
        assert await bench.calls(*steps, call("logged", factor=2, n=4)) == ["11", "20", "6", "8"]
    assert Till(1).add(2) == 3


@pytest.mark.parametrize(
    ("value", "text", "media"),
    [
        ("é", "é", 0),
        (type("Markup", (str,), {})("<b>"), "<b>", 0),
        ({"keys": {"a": 1}.keys(), "half": Fraction(1, 2)}, '{"keys":["a"],"half":0.5}', 0),
        (None, "", 0),
        ({"seats": [Seat(1)], "by": Guest(name="A")}, '{"seats":[{"row":1}],"by":{"name":"A"}}', 0),
        (["a", "b"], '["a","b"]', 0),
        (Media(PNG, "image/png"), "", 1),
        (["See:", Media(PNG, "image/png"), Path(__file__)], "See:", 2),
        (ToolResult("as is"), "as is", 0),
    ],
)
async def test_what_a_function_returns_becomes_text_and_media(value, text, media):
    async with open_bench(tool(lambda: value, name="get")) as bench:
        await bench.calls(call("get"))
    [finished] = bench.finished
    assert (finished.status, finished.output, len(bench.result.media)) == ("completed", text, media)


@pytest.mark.parametrize(
    ("value", "words"),
    [(object(), "no JSON form"), ({(1, 2): 3}, "key"), (Path("/"), "not a file")],
)
async def test_a_result_that_cannot_be_sent_is_a_failed_call(value, words):
    async with open_bench(tool(lambda: value, name="get")) as bench:
        [told] = await bench.calls(call("get"))
    assert (bench.finished[0].status, words in told) == ("failed", True)


async def test_a_sync_function_may_run_a_loop_of_its_own_or_raise():
    tools = [tool(lambda: anyio.run(anyio.sleep, 0), name="nap"), tool(lambda: 1 / 0, name="oops")]
    async with open_bench(*tools) as bench:
        told = await bench.calls(call("nap"), call("oops"))
    assert (bench.finished[0].status, "ZeroDivisionError" in told[1]) == ("completed", True)


async def test_sync_calls_reuse_a_thread_but_not_a_context():
    seen = contextvars.ContextVar("seen", default=False)

    @tool
    def visit():
        was = seen.get()
        seen.set(True)
        return [threading.current_thread().native_id, was]

    async with open_bench(visit) as bench:
        first, second = await bench.calls(call("visit"), call("visit"))
    assert first == second
    assert first.endswith("false]")


async def test_stuck_functions_time_out_and_starve_nobody():
    release = threading.Event()
    stuck = tool(lambda: release.wait(), name="stuck", timeout=0.5)
    count = int(anyio.to_thread.current_default_thread_limiter().total_tokens) + 5
    try:
        async with open_bench(stuck, tool(lambda: "here", name="quick", timeout=5)) as bench:
            *late, quick = await bench.calls(together(*[call("stuck")] * count, call("quick")))
    finally:
        release.set()
    assert (set(late), quick) == ({"stuck timed out after 0.5 s."}, "here")


def test_a_stuck_function_does_not_keep_the_process_alive(anyio_backend):
    program = f"""
import anyio, threading
from harness_host import tool
async def main():
    with anyio.move_on_after(0.1):
        await tool(lambda: threading.Event().wait(), name="stuck").run({{}}, None)
anyio.run(main, backend={anyio_backend!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=20)


def spread(*names): ...
def opaque(lock: threading.Thread): ...
def unresolved(a: "Missing"): ...  # noqa: F821
def fielded(a: int = pydantic.Field(1)): ...
def mixed(a: msgspec.defstruct("Mixed", [("n", pydantic.PositiveInt)])): ...
def generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "words"),
    [
        (spread, {}, r"spread.*\*names"),
        (opaque, {}, "Thread has no JSON form"),
        (unresolved, {}, "Missing"),
        (fielded, {}, "Annotated"),
        (mixed, {}, "Mixed.* has no JSON form"),
        (generator, {}, "generator"),
        (lambda: 1, {}, "name="),
        (lambda: 1, {"name": "two words"}, "name="),
        (lambda: 1, {"name": "a", "timeout": -1}, "timeout"),
        ("lookup", {}, "by keyword"),
    ],
)
def test_a_bad_definition_is_a_config_error(function, options, words):
    with pytest.raises(ConfigError, match=words):
        tool(function, **options)
