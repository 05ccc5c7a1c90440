"""One refused part of a conversation does not fail the session's later turns."""

import pytest
from msgspec.structs import replace

from each_store import ON_EACH_STORE
from harness_host import errors, events, tool
from harness_protocol import Entry, Media, ToolCall
from puppet import ABLE, Puppet, echo, events_of, host_of, of_type

pytestmark = ON_EACH_STORE

GOOD, BAD = Media(b"good", "image/png"), Media(b"bad", "image/png")
BAD_IMAGE = errors.ModelError("Could not process image")
UNEXPLAINED = errors.ModelError("Bad request")


class Provider(Puppet):
    """Keeps a thread, and fails with `error` if `refuses` any entry of the conversation."""

    def __init__(self, refuses, error, *, history="harness", replay_safe=True):
        super().__init__(self.answer, contract=replace(ABLE, history=history))
        self.refuses, self.error, self.replay_safe = refuses, error, replay_safe
        self.heard = []

    async def answer(self, attempt, host):
        if self.contract.history == "host":
            self.heard = list(await host.history())
        elif attempt.binding is None:
            self.heard = list(attempt.missed)
        self.heard.append(Entry("user", attempt.prompt, attempt.images))
        if attempt.prompt == "refund":
            result = await host.call_tool(ToolCall("1", "refund"))
            self.heard.append(Entry("tool", result.text, result.media))
        if attempt.route.model == "m1" and any(map(self.refuses, self.heard)):
            return self.error.as_result(replay_safe=self.replay_safe)
        return await echo(attempt, host)

    @property
    def media(self):
        return [media for entry in self.heard for media in entry.media]

    @property
    def text(self):
        return "\n".join(entry.text for entry in self.heard)


@pytest.fixture(params=["harness", "host"])
def history(request):
    return request.param


def has_bad_image(entry):
    return BAD in entry.media


async def turn(host, prompt, **options):
    seen = await events_of(host.session("s").stream(prompt, **options))
    return seen[-1].result, [notice.message for notice in of_type(seen, events.Notice)]


@pytest.mark.parametrize("error", [BAD_IMAGE, UNEXPLAINED], ids=["named", "unexplained"])
async def test_only_the_refused_image_is_left_out_and_the_user_is_told_once(history, error):
    provider = Provider(has_bad_image, error, history=history)
    async with host_of(provider) as host:
        await turn(host, "first", images=[GOOD])
        refused, _ = await turn(host, "second", images=[BAD])
    async with host_of(provider) as host:
        third, notices = await turn(host, "third")
        fourth, later_notices = await turn(host, "fourth")
        transcript = await host.session("s").transcript()
    assert (refused.error.message, third.text) == (error.message, "re: third")
    assert "puppet/m1 refused earlier attachments" in notices[-1]
    assert (len(fourth.attempts), later_notices) == (1, [])
    assert provider.media == [GOOD]
    assert "second\n[An attachment was left out" in provider.text
    assert [media for entry in transcript for media in entry.media] == [GOOD, BAD]


async def test_a_model_that_takes_no_images_can_take_over_and_another_still_gets_them(history):
    provider = Provider(lambda entry: entry.media, BAD_IMAGE, history=history)
    async with host_of(provider) as host:
        for prompt in ("first", "second"):
            await turn(host, prompt, images=[GOOD], model="puppet/m2")
        assert (await turn(host, "third"))[0].text == "re: third"
        assert len((await turn(host, "fourth"))[0].attempts) == 1
    other = Provider(has_bad_image, BAD_IMAGE)
    other.id = "other"
    async with host_of(other) as host:
        await turn(host, "fifth")
    assert (provider.media, other.media) == ([], [GOOD, GOOD])


async def test_a_new_image_gets_through_when_an_old_one_is_refused(history):
    provider = Provider(has_bad_image, BAD_IMAGE, history=history)
    async with host_of(provider) as host:
        await turn(host, "first", images=[BAD], model="puppet/m2")
        result, _ = await turn(host, "second", images=[GOOD])
    assert (result.text, provider.media) == ("re: second", [GOOD])


@pytest.mark.parametrize(
    "error", [errors.ModelError("flagged"), errors.ContextOverflowError("too long")], ids=str
)
async def test_a_refused_message_is_left_out_of_later_turns(history, error):
    provider = Provider(lambda entry: "poison" in entry.text, error, history=history)
    async with host_of(provider) as host:
        await turn(host, "first", images=[GOOD])
        failed = [(await turn(host, "poison"))[0] for _ in range(2)]
        result, notices = await turn(host, "last")
        assert len((await turn(host, "very last"))[0].attempts) == 1
    assert [(each.status, each.error.kind) for each in failed] == [("failed", error.kind)] * 2
    assert len(failed[0].attempts) == 1
    assert result.text == "re: last"
    assert "refused earlier messages" in notices[-1]
    assert ("first" in provider.text, provider.media) == (True, [GOOD])


@pytest.mark.parametrize("returned", ["poison", BAD], ids=["text", "image"])
async def test_a_turn_that_acted_is_not_repeated_and_its_call_is_remembered(history, returned):
    ran = []

    @tool
    async def refund():
        """Refund the order."""
        ran.append(True)
        return returned

    error = BAD_IMAGE if returned is BAD else UNEXPLAINED
    provider = Provider(lambda e: has_bad_image(e) or "poison" in e.text, error, history=history)
    async with host_of(provider, tools=[refund]) as host:
        failed, _ = await turn(host, "refund")
        result, _ = await turn(host, "and now?")
    assert (failed.status, result.text, ran) == ("failed", "re: and now?", [True])
    assert [(e.call.name, e.status) for e in provider.heard if e.call] == [("refund", "completed")]


@pytest.mark.parametrize("replay_safe", [True, False])
async def test_a_thread_with_another_accounts_reasoning_is_rebuilt(replay_safe):
    error = errors.ModelError("Unreadable (invalid_encrypted_content)")
    provider = Provider(lambda entry: entry.text == "sealed", error, replay_safe=replay_safe)
    async with host_of(provider) as host:
        await turn(host, "first")
        provider.heard.append(Entry("assistant", "sealed"))
        results = [(await turn(host, prompt))[0] for prompt in ("second", "third")]
    assert [(each.status, each.thread) for each in results] == (
        [("completed", "rebuilt"), ("completed", "resumed")]
        if replay_safe
        else [("failed", "resumed"), ("completed", "rebuilt")]
    )
    assert provider.text.split("\n").count("second") == 1


async def test_a_failure_with_another_cause_costs_the_conversation_nothing(history):
    provider = Provider(lambda entry: False, UNEXPLAINED, history=history)
    async with host_of(provider) as host:
        await turn(host, "first", images=[GOOD])
        provider.refuses = lambda entry: True
        failed = [await turn(host, prompt) for prompt in ("second", "third")]
        provider.refuses = lambda entry: False
        _, notices = await turn(host, "fourth")
    assert [(r.status, "left out" in str(told)) for r, told in failed] == [("failed", False)] * 2
    assert (notices, provider.media) == ([], [GOOD])
    assert provider.text.split("\n") == ["first", "re: first", "second", "third", "fourth"]


async def test_a_runtime_that_cannot_retry_safely_recovers_in_later_turns(history):
    provider = Provider(
        lambda entry: "poison" in entry.text, UNEXPLAINED, history=history, replay_safe=False
    )
    prompts = ["poison", "a", *["b"] * (history == "harness"), "c"]
    async with host_of(provider) as host:
        results, notices = zip(*[await turn(host, prompt) for prompt in prompts], strict=True)
    assert [each.status for each in results] == ["failed"] * (len(prompts) - 1) + ["completed"]
    assert len(provider.attempts) == len(prompts)
    assert "refused earlier messages" in str(notices)


@pytest.mark.parametrize("words", ["The text or image was flagged", "Bad thinking block"])
async def test_a_message_that_blames_the_wrong_part_does_not_end_the_search(history, words):
    provider = Provider(lambda e: "poison" in e.text, errors.ModelError(words), history=history)
    async with host_of(provider) as host:
        await turn(host, "first", images=[GOOD])
        await turn(host, "poison")
        result, notices = await turn(host, "last")
    assert (result.text, provider.media) == ("re: last", [GOOD])
    assert ["refused earlier messages" in each for each in notices if "left out" in each] == [True]


async def test_an_image_that_only_the_thread_holds_goes_with_the_thread():
    provider = Provider(has_bad_image, BAD_IMAGE)
    async with host_of(provider) as host:
        await turn(host, "first")
        provider.heard.append(Entry("tool", "What a native tool saw", (BAD,)))
        result, _ = await turn(host, "second")
    assert (result.text, result.thread) == ("re: second", "rebuilt")


@pytest.mark.parametrize(
    ("words", "images", "outcomes"),
    [
        ("Down, or refusing an image", [BAD], [("failed", 1), ("completed", 2)]),
        ("Down, or refusing an image", [], [("failed", 1), ("failed", 1)]),
        ("Down", [BAD], [("failed", 1), ("failed", 1)]),
    ],
)
async def test_an_overload_is_doubted_only_if_it_repeats_and_names_images(words, images, outcomes):
    provider = Provider(lambda e: has_bad_image(e) or not images, errors.OverloadedError(words))
    async with host_of(provider) as host:
        await turn(host, "first", images=images, model="puppet/m2")
        results = [(await turn(host, prompt))[0] for prompt in ("second", "third")]
    assert [(each.status, len(each.attempts)) for each in results] == outcomes
    assert [each.thread for each in results if each.error] in (["resumed"], ["resumed"] * 2)
