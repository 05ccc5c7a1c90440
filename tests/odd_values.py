"""Values that a tool call may hold, up to each limit, for the tests that must store them all."""

import json
import math
import sys
from functools import wraps

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from harness_protocol import MAX_NESTING, Tool, ToolResult


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def on_the_usual_stack(test):
    """Hypothesis raises the recursion limit, which would hide what deep values do to the host."""

    @wraps(test)
    async def limited(*args, **kwargs):
        raised = sys.getrecursionlimit()
        sys.setrecursionlimit(1000)
        try:
            await test(*args, **kwargs)
        finally:
            sys.setrecursionlimit(raised)

    return limited


def nested(levels, core=1):
    """Arguments with exactly this many levels of objects and lists."""
    for level in range(levels - 1):
        core = [core] if level % 2 else {"in": core}
    return {"value": core}


def recording(ran, returns=lambda: ToolResult("kept")):
    """A tool called `keep` that takes anything, and appends its arguments to `ran`."""

    async def run(arguments, turn):
        ran.append(arguments)
        return returns()

    schema = {"type": "object", "properties": {"value": {}}}
    return Tool(name="keep", description="Keep it.", input_schema=schema, run=run)


def is_strict_json(value):
    return bool(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())


TEXTS = st.text(max_size=20) | st.sampled_from(
    ["", "\0", "a\0b", "\\u0000", "\u2028", "\uffff", "\U0010ffff", "'\"%_", "x" * 100_000]
)
BROKEN_TEXTS = TEXTS | st.sampled_from(["\ud800", "a\udfffb", "\udc00\ud800"])
_NUMBERS = (
    st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.sampled_from([2**63, -(2**64), 10**400, 1e308, 5e-324])
)
_NOT_JSON = st.sampled_from(
    [math.nan, math.inf, -math.inf, b"\xff", {1, 2}, (1, 2), 1j, object, {None: 1}, {(1, 2): 3}]
) | st.builds(pow, st.just(10), st.just(5000))


def _arguments(keys, leaves):
    flat = st.none() | st.booleans() | _NUMBERS | leaves
    values = st.recursive(
        flat, lambda inner: st.lists(inner) | st.dictionaries(keys, inner), max_leaves=8
    )
    levels = st.sampled_from([100, 128, 330, 500, MAX_NESTING]) | st.integers(1, MAX_NESTING)
    # Hypothesis cannot print a deep value, so a test is given a function that makes it.
    shallow = st.dictionaries(keys, values, max_size=3).map(lambda value: lambda: value)
    return shallow | st.builds(lambda n, core: lambda: nested(n, core), levels, st.none() | keys)


JSON_ARGUMENTS = _arguments(TEXTS, TEXTS)
ANY_ARGUMENTS = _arguments(BROKEN_TEXTS, BROKEN_TEXTS | _NOT_JSON)
