from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_protocol.errors import HandshakeError, ProtocolError
from harness_protocol.transport import require_version, version_key
from harness_protocol.transport._lines import LineSplitter

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
LINES = st.lists(st.text("a\r\x0b\u2028\u2029\x85é😀", max_size=8).map(str.encode))


@seeded
@given(LINES, st.sets(st.integers(0, 200)))
def test_only_the_newline_byte_ends_a_line_however_the_bytes_are_split(lines, cuts):
    data, splitter = b"".join(line + b"\n" for line in lines), LineSplitter()
    edges = sorted({0, len(data), *cuts})
    pieces = [data[start:end] for start, end in pairwise(edges)]
    assert [line for piece in pieces for line in splitter.feed(piece)] == lines


def test_a_line_may_reach_the_limit_but_not_pass_it():
    splitter = LineSplitter(limit=4)
    assert splitter.feed(b"ab") + splitter.feed(b"cd\nab") == [b"abcd"]
    with pytest.raises(ProtocolError, match="over the limit"):
        splitter.feed(b"cde")


@pytest.mark.parametrize(
    "found",
    ["0.125.0", "0.125", "v0.125.1", "0.128.0-alpha.1", "0.125.0+build.5", "0.1000.0", "1.0.0.0"],
)
def test_a_good_version_is_never_refused(found):
    assert require_version(found, "0.125.0", program="codex") == found


@pytest.mark.parametrize(
    "found", ["0.124.9", "0.125.0-alpha.1", "0.125.0-1", "0.125.0rc1", "0.13.0", "dev", "", None]
)
def test_a_refusal_names_both_versions_and_the_program(found):
    with pytest.raises(HandshakeError, match=rf"^/bin/codex .*{found or 'no version'}.*0\.125\.0"):
        require_version(found, "0.125.0", program="/bin/codex")


RELEASES = st.tuples(*[st.integers(0, 200)] * 3)


@seeded
@given(RELEASES, RELEASES, st.text())
def test_versions_sort_by_number_and_any_text_is_survived(a, b, text):
    first, second = (".".join(map(str, release)) for release in (a, b))
    assert (version_key(first) < version_key(second)) == (a < b)
    assert version_key(f"{first}-rc.2") < version_key(f"{first}-rc.10") < version_key(first)
    assert version_key(f"x{text}") is None


@pytest.mark.parametrize(
    "ascending",
    [
        "1.0.0-1 1.0.0-alpha 1.0.0-alpha.1 1.0.0-alpha.beta 1.0.0-beta.2 1.0.0-beta.11 1.0.0",
        "0.9.0 1.0.0-alpha.9 1.0.0-alpha.9.2 1.0.0-alpha.10 1.0.0-nightly.20260101 1.0.0-rc.1",
        "1.0.dev1 1.0a1 1.0rc2 1.0rc10 1.0 1.0.post1 1.0.1.custom 1.0.1",
        "1.0.dev1 1.0a1 1.0-alpha.2 1.0b1 1.0-beta2 1.0-rc.1 1.0rc2 1.0-rc3 1.0-rc.10 1.0",
    ],
)
def test_semver_and_pep_440_each_keep_their_order(ascending):
    for lower, higher in pairwise(ascending.split()):
        assert version_key(lower) < version_key(higher), (lower, higher)


def test_build_metadata_does_not_count():
    assert version_key("1.2.0+abc.5") == version_key("v1.2")


@pytest.mark.parametrize(
    "text", ["1.0-", "1.0+", "1..0", "1.0 beta", pytest.param("1" * 5000, id="huge")]
)
def test_what_is_no_version_has_no_key(text):
    assert version_key(text) is None
