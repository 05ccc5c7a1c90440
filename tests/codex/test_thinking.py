"""A thinking level that the model lacks becomes the nearest that it has."""

import pytest

from codex.own_home import each_release, notices_of, own_home  # noqa: F401

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


async def test_each_level_is_sent_as_it_is_or_as_the_nearest_with_a_notice(own, model, release):
    cases = [
        ("gpt-5.5", "off", "none"),
        ("gpt-5.5", "minimal", "low"),
        ("gpt-5.5", "xhigh", "xhigh"),
        ("gpt-5.5-2026-04-23", "max", "xhigh"),
    ]
    if release != "0.125.0":  # It does not know these models.
        cases += [("gpt-6-sol", "max", "max"), ("gpt-6-astra", "off", "low")]
    own.log_in()
    async with own.host() as host:
        for name, asked, sent in cases:
            notices = await notices_of(host, model=f"openai/{name}", thinking=asked)
            assert model.requests[-1].body["reasoning"]["effort"] == sent
            is_changed = sent not in (asked, "none")
            assert (f"no thinking level {asked}" in notices) == is_changed
            assert (f"runs at {sent}" in notices) == is_changed
        assert "thinking" not in await notices_of(host, model="openai/unlisted", thinking="off")


async def test_another_server_gets_any_level_that_codex_can_send(open_host, model, release):
    highest = "xhigh" if release == "0.125.0" else "max"
    async with open_host() as host:
        for asked, sent in (("minimal", "minimal"), ("max", highest)):
            notices = await notices_of(host, thinking=asked)
            assert model.requests[-1].body["reasoning"]["effort"] == sent
            assert (f"runs at {sent}" in notices) == (asked != sent)
