"""The quick way to parse a config must agree with the `json5` package on every text."""

import sys

import json5
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness_host.config._document import MAX_BYTES
from harness_host.config._json5 import loads

GAPS = st.sampled_from(["", "", " ", "\n", "/* a: 1, ] */", '// "b",}\n', "//'\r", "/**/", "\f"])
KEYS = st.sampled_from(["a", "$b_1", "true", '"c: // d"', "'e'", "é", "1f"])
SCALARS = st.sampled_from(
    ["1", "-2e3", "0x1", "null", "true", '"a: ,]"', r'"\\"', r'"\" /* "', "'\"//'", '"http://b"']
)
SLIPS = st.sampled_from(["", ",", ":", '"', "'", "/", "/*", "*/", "//", "\\", "a", "1", "]", "}"])


def spaced(part):
    return st.tuples(GAPS, part, GAPS).map("".join)


def listed(opening, item, closing):
    items = st.lists(spaced(item), max_size=3).map(",".join)
    return st.tuples(items, st.sampled_from(["", ","]), GAPS).map(
        lambda parts: opening + "".join(parts) + closing
    )


def containers(value):
    pair = st.tuples(spaced(KEYS), spaced(value)).map(":".join)
    return listed("[", value, "]") | listed("{", pair, "}")


@st.composite
def texts(draw):
    text = draw(spaced(st.recursive(SCALARS, containers, max_leaves=6)))
    at = draw(st.integers(0, len(text)))
    return text[:at] + draw(SLIPS) + text[at:] if draw(st.booleans()) else text


def outcome(parse):
    try:
        return parse()
    except ValueError as error:
        return "refused", str(error)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(texts())
@example("[,]")
@example("{/**/,}")
@example("[1,,]")
@example("[1/**/2]")
@example("[1] /* open")
@example("[1, // a\u20282]")
def test_the_value_or_the_mistake_is_that_of_json5(text):
    expected = outcome(lambda: json5.loads(text, object_pairs_hook=tuple))
    assert outcome(lambda: loads(text, tuple)) == expected


def test_comments_bare_keys_and_trailing_commas_do_not_need_json5(monkeypatch):
    monkeypatch.setitem(sys.modules, "json5", None)
    text = '{\n  // The way there\n  url: "http://a/*b*/", list /* of one */ : [1,],\n}'
    assert loads(text, dict) == {"url": "http://a/*b*/", "list": [1]}


@pytest.mark.parametrize("piece", ["/* ", '"\\', "a", ", ", "[ "])
def test_the_largest_file_cannot_keep_the_rewriting_busy(piece):
    with pytest.raises(ValueError, match="Unexpected"):
        loads("?" + piece * (MAX_BYTES // len(piece)), dict)
