"""What spares a delta or a tool call some work must change nothing else."""

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness_host import errors, events, tool
from harness_host.store import _content
from harness_host.tools._plain import plain_record
from harness_host.turns import _projection, _stream, _writer
from harness_host.turns._event_log import _MOST_RAW, EventLog
from harness_host.turns._masking import masked
from harness_protocol import Entry, Secrets, ToolCall, TurnResult
from puppet import Puppet, emitting, events_of, host_of, of_type

pytestmark = pytest.mark.anyio

KEY = "sk-zebra-0123456789"
TEXTS = st.lists(st.sampled_from(["NO_", "REPLY", "é ", "", KEY[:5], KEY[5:]]), min_size=1)
OTHERS = [events.Message("m", "whole"), events.ReasoningDelta("m", "ah"), "store", "close"]


def projected(steps, *, together):
    (secrets := Secrets()).add(KEY)
    log, entries = EventLog(secrets, _stream.Stream(pytest.fail), is_stored=True), {}
    projection = _projection.Projection(log, entries.__setitem__, lambda event: None)
    for step in steps:
        match step:
            case "store":
                log.unwritten()
            case "close":
                projection.close()
            case (item_id, texts) if together:
                projection.emit_text(item_id, texts)
            case (item_id, texts):
                for text in texts:
                    projection.emit(events.TextDelta(item_id, text))
            case _:
                projection.emit(step)
    projection.messages.complete()
    log.end(TurnResult(status="completed", text=projection.messages.finish()), None)
    return log.stream._waiting, log.unwritten(), entries


@given(st.lists(st.tuples(st.sampled_from("mmn"), TEXTS) | st.sampled_from(OTHERS)))
def test_deltas_give_the_same_stream_log_and_transcript_together_as_one_by_one(steps):
    assert projected(steps, together=True) == projected(steps, together=False)


async def test_deltas_that_come_together_merge_for_a_reader_that_fell_behind():
    async def play(attempt, link):
        for start in range(0, len(words), 100):
            link.emit_text("m", words[start : start + 100])

    words = [f"{n} " for n in range(20_000)]
    async with host_of(Puppet(play)) as host:
        seen = await events_of(host.stream("hi"))
    assert "".join(delta.text for delta in of_type(seen, events.TextDelta)) == "".join(words)
    assert len(seen) < _stream.MERGE_AFTER_EVENTS + 10


async def test_deltas_that_come_together_wake_the_reader():
    stream = _stream.Stream(pytest.fail)
    with anyio.fail_after(20):
        async with anyio.create_task_group() as group:
            group.start_soon(stream.refill)
            await anyio.wait_all_tasks_blocked()
            stream.put_texts("m", ["a", "b"])
    assert [delta.text for delta in stream.batch] == ["a", "b"]


def test_deltas_that_come_together_do_not_pile_up_apart_in_the_log():
    log = EventLog(Secrets(), None, is_stored=True)
    for _ in range(200):
        log.put_texts("m", ["a"] * 100)
    assert len(log._run.texts) <= _MOST_RAW + 100
    assert "".join(delta.text for delta in log.unwritten()) == "a" * 20_000


def test_deltas_that_come_together_count_against_the_limit_of_unread_text(monkeypatch):
    monkeypatch.setattr(_stream, "MAX_UNREAD_CHARACTERS", 100)
    failures = []
    stream = _stream.Stream(failures.append)
    stream.put_texts("m", ["ten chars."] * 10)
    assert not failures
    stream.put_texts("m", ["ten chars."] * 2)
    assert [type(failure) for failure in failures] == [errors.StalledError]


async def test_text_in_any_script_is_passed_on_unchecked_but_for_a_lone_surrogate(monkeypatch):
    def noted(record):
        checked.append(record.text)
        return plain_record(record)

    checked, texts = [], ["Привет", ", ", "世界", "\ud83d", "!"]
    monkeypatch.setattr(_projection, "plain_record", noted)
    async with host_of(Puppet(emitting(*(events.TextDelta("m", t) for t in texts)))) as host:
        seen = await events_of(host.stream("hi"))
    assert [delta.text for delta in of_type(seen, events.TextDelta)] == [*texts[:3], "?", "!"]
    assert checked == ["Привет", "\ud83d"]  # The first delta of a message may be `NO_REPLY`.


def test_a_record_that_is_plain_is_not_copied_but_its_free_form_fields_are():
    assert plain_record(end := events.ToolFinished("c", "failed", "é", 1)) is end
    start = events.ToolStarted("c", "echo", {"list": [1]})
    assert plain_record(start) == start
    assert plain_record(start).arguments["list"] is not start.arguments["list"]


def test_a_record_is_searched_for_secrets_only_while_there_are_any(monkeypatch):
    secrets, entry = Secrets(wider := Secrets()), Entry("user", f"42 {KEY}")
    with secrets.holding(["42"]):
        assert masked(entry, secrets).text == f"[redacted] {KEY}"
    with monkeypatch.context() as patch:
        patch.setattr(secrets, "redact", pytest.fail)
        assert masked(entry, secrets) is entry
    (tenant := Secrets(Secrets())).add(KEY, of_tenant=True)
    wider.add(KEY)
    assert masked(entry, secrets).text == masked(entry, tenant).text == "42 [redacted]"


def test_the_entries_of_a_batch_are_not_measured_again(monkeypatch):
    large = Entry("user", "x" * (_content.PIECE + 1))
    small, alone = _content.batches({0: Entry("user", "a"), 1: Entry("user", "b"), 2: large})
    assert _content.pack(alone)[2].body is None
    monkeypatch.setattr(_content, "size_of", pytest.fail)
    assert [_content.decode_entry(row.body).text for row in _content.pack(small).values()] == [
        *"ab"
    ]


def test_many_entries_share_one_commit_unless_they_are_too_many_or_too_much_together():
    def is_small(count, characters):
        return _content.is_small(dict.fromkeys(range(count), Entry("user", "x" * characters)))

    assert is_small(_writer._MOST_UNWRITTEN, 100)
    assert not is_small(300, 0)
    assert not is_small(40, 1000)


async def test_a_burst_of_calls_is_written_before_it_would_have_to_wait(monkeypatch):
    @tool
    async def send() -> str:
        """Send a message."""
        return "sent"

    async def noted(claim, changes):
        async with writing:
            await write(claim, changes)
        sizes.append(len(changes.entries))
        if sizes[-1] > 2:
            written.set()

    async def play(attempt, link):
        with anyio.fail_after(60):
            while not written.is_set():
                await link.call_tool(ToolCall(str(len(calls)), "send"))
                calls.append(True)
                async with writing:  # However slow the disk is, the store keeps up.
                    pass

    # The burst never ends, and neither does the writer's rest.
    monkeypatch.setattr(_writer, "_COMMIT_GAP_SECONDS", 600)
    calls, sizes, writing, written = [], [], anyio.Lock(), anyio.Event()
    async with host_of(Puppet(play), tools=[send]) as host:
        write = host._store.turns.write
        monkeypatch.setattr(host._store.turns, "write", noted)
        await host.session("s").run("hi")
    assert 2 < max(sizes) < _writer._MOST_UNWRITTEN
