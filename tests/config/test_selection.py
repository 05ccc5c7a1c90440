"""Which runtime runs a model, through `Host.select`."""

import json
import logging
from pathlib import Path

import pytest

from harness_host import Host, Manifest, Plugin
from harness_protocol import AttemptResult, Contract, Harness, Provider, Support, events
from harness_protocol.errors import ConfigError, InputError, SelectionError

CASES = json.loads((Path(__file__).parents[1] / "cases" / "selection.json").read_text())
INSTALLED = {"codex": {"command": ["true"]}, "claude-cli": {"command": ["true"]}}


class Probe(Harness):
    """Claims the provider `acme`, and keeps the routes of its attempts."""

    contract = Contract(access=("read-only",))

    def __init__(self, id, support=None):
        self.id, self.support, self.routes = id, support or Support(True), []

    def supports(self, route, *, pinned):
        if isinstance(self.support, Exception):
            raise self.support
        return self.support if pinned or route.provider == "acme" else Support(False)

    async def run(self, attempt, host):
        self.routes.append(attempt.route)
        host.emit(events.Message("m", "done", "final"))
        return AttemptResult(status="completed")


def host_with(config, *harnesses, provider=None):
    def register(api):
        for harness in harnesses:
            api.register_harness(harness)
        if provider:
            api.register_provider(provider)

    config = config | {"harnesses": INSTALLED | config.get("harnesses", {})}
    return Host(config, plugins=[Plugin("probes", Manifest(), register)])


def acme(**provider):
    return {"models": {"providers": {"acme": provider}}}


def defaults(**settings):
    return {"agents": {"defaults": settings}}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_selection_cases(case, monkeypatch):
    for name, value in case.get("env", {}).items():
        monkeypatch.setenv(name, value)
    host = host_with(case["config"])
    try:
        found = {"runtime": host.select(case["model"], agent=case.get("agent")).runtime}
    except SelectionError as error:
        found = {"error": error.kind}
    assert found == case["expect"]


@pytest.mark.parametrize(
    ("ref", "expected"),
    [
        (" Acme / Org/M1 ", "acme/Org/M1"),
        ("acme/acme/m1", "acme/m1"),
        ("gpt-5.5", "openai/gpt-5.5"),
        ("FAST", "acme/m2"),
    ],
)
def test_a_ref_is_normalised(ref, expected):
    assert host_with(defaults(models={"acme/m2": {"alias": "fast"}})).select(ref).model == expected


@pytest.mark.parametrize("ref", ["acme/", "/m1", " ", "acme/m\n1"])
def test_a_broken_ref_is_an_input_error(ref):
    with pytest.raises(InputError, match="write provider/model"):
        host_with({}).select(ref)


def test_a_pin_holds_whatever_the_case_of_the_model():
    host = host_with(defaults(models={"openai/GPT-5.5": {"agentRuntime": {"id": "pi"}}}))
    assert host.select("openai/gpt-5.5").runtime == "embedded"


def test_another_providers_ref_is_not_a_bare_key():
    host = host_with(defaults(models={"org/m1": {"agentRuntime": {"id": "ghost"}}}))
    assert host.select("acme/org/m1").runtime == "embedded"


def test_the_callers_runtime_beats_the_config():
    host = host_with(acme(agentRuntime={"id": "ghost"}), Probe("a"))
    selection = host.select("acme/m1", runtime=" A ")
    assert (selection.runtime, selection.policy.source) == ("a", "caller")


BROKEN_PINS = {
    "codx": "is not registered: did you mean 'codex'",
    "off": "is disabled",
    "absent": "is not installed: get it",
    "picky": "does not support it: wrong API",
}


def host_with_broken(pin):
    config = acme(agentRuntime=pin) | {
        "plugins": {"deny": ["off"]},
        "harnesses": {"off": {"kind": "stdio", "command": "true"}},
    }
    absent = Probe("absent", Support(True, -1, missing="get it"))
    return host_with(config, Probe("spare"), absent, Probe("picky", Support(False, 0, "wrong API")))


@pytest.mark.parametrize(("runtime", "why"), BROKEN_PINS.items())
def test_a_pin_that_cannot_be_honoured_fails_closed(runtime, why):
    with pytest.raises(SelectionError, match=why) as caught:
        host_with_broken({"id": runtime}).select("acme/m1")
    assert "models.providers.acme.agentRuntime" in caught.value.message


@pytest.mark.parametrize(("runtime", "why"), BROKEN_PINS.items())
def test_a_pins_fallback_goes_to_embedded_and_says_so(runtime, why, caplog):
    selection = host_with_broken({"id": runtime, "fallback": "embedded"}).select("acme/m1")
    assert (selection.runtime, selection.reason) == ("embedded", "fallback")
    assert why in caplog.text


@pytest.mark.parametrize(
    ("model", "provider"),
    [
        ({"id": "ghost"}, {"id": "ghost", "fallback": "embedded"}),
        ({"fallback": "embedded"}, {"id": "ghost"}),
    ],
)
def test_a_fallback_counts_only_in_its_own_scope(model, provider):
    config = acme(agentRuntime=provider) | defaults(models={"acme/m1": {"agentRuntime": model}})
    with pytest.raises(SelectionError, match="ghost"):
        host_with(config).select("acme/m1")


@pytest.mark.parametrize("pin", [{"id": "auto", "fallback": "none"}, {"fallback": "none"}])
def test_auto_can_forbid_embedded(pin):
    assert host_with(acme(agentRuntime=pin), Probe("a")).select("acme/m1").runtime == "a"
    with pytest.raises(SelectionError, match="no runtime claims acme/m1"):
        host_with(acme(agentRuntime=pin)).select("acme/m1")


def test_a_missing_program_does_not_hand_its_claim_to_another():
    host = host_with({}, Probe("a"), Probe("b", Support(True, 5, missing="get it")))
    with pytest.raises(SelectionError, match="b, which is not installed: get it"):
        host.select("acme/m1")


def test_a_harness_that_raises_does_not_hand_its_claim_to_another():
    with pytest.raises(SelectionError, match="runtime b failed when asked"):
        host_with({}, Probe("a"), Probe("b", KeyError("x"))).select("acme/m1")


def test_auto_false_holds_for_any_harness_but_not_against_a_pin():
    host = host_with({"harnesses": {"a": {"auto": False}}}, Probe("a"))
    assert host.select("acme/m1").runtime == "embedded"
    assert host.select("acme/m1", runtime="a").runtime == "a"


@pytest.mark.parametrize("entry", [{"kind": "stdoi"}, {"providers": ["acme"]}])
def test_a_harness_of_no_known_kind_is_a_config_error(entry):
    with pytest.raises(ConfigError, match=r'harnesses\.a\.kind: .*use "acp" or "stdio"'):
        host_with({"harnesses": {"a": {"command": "true", **entry}}})


def test_each_ignored_pin_is_named_with_its_remedy(monkeypatch, caplog):
    monkeypatch.setenv("OPENCLAW_AGENT_RUNTIME", "pi")
    config = defaults(agentRuntime={"id": "pi"}, embeddedHarness={"runtime": "auto"})
    assert host_with(config).select().runtime == "codex"
    assert [message.split()[0] for message in caplog.messages] == [
        "agents.defaults.agentRuntime",
        "agents.defaults.embeddedHarness",
        "OPENCLAW_AGENT_RUNTIME",
    ]
    assert "doctor --fix" in caplog.messages[0]


@pytest.mark.parametrize(
    ("older", "model", "expected"),
    [
        ({"runtime": "codex"}, "openai/gpt-5.5", "codex"),
        ({"runtime": "codex"}, "other/m1", None),
        ({"runtime": "codex", "fallback": "pi"}, "other/m1", "embedded"),
        ({"runtime": "codex", "fallback": "pi"}, "acme/m1", None),
        ({"runtime": "pi"}, "openai/gpt-5.5", None),
        ({"runtime": "pi"}, "other/m1", "embedded"),
        ({"runtime": "auto", "fallback": "none"}, "acme/m1", "a"),
        ({"fallback": "none"}, "other/m1", None),
    ],
)
def test_embedded_harness_still_fails_closed(older, model, expected):
    host = host_with(defaults(embeddedHarness=older), Probe("a"))
    if expected:
        assert host.select(model).runtime == expected
    else:
        with pytest.raises(SelectionError, match=r"agents\.defaults\.embeddedHarness"):
            host.select(model)


def test_the_session_rule_orders_the_variable_the_model_the_agent_and_the_defaults(monkeypatch):
    agents = {
        "defaults": {
            "embeddedHarness": {"runtime": "a"},
            "models": {"acme/pinned": {"agentRuntime": {"id": "c"}}},
        },
        "entries": {"w": {"embeddedHarness": {"runtime": "b"}}},
    }
    host = host_with({"runtimeSelection": "session", "agents": agents}, *map(Probe, "abcd"))
    assert host.select("other/m1").runtime == "a"
    assert host.select("other/m1", agent="w").runtime == "b"
    assert host.select("acme/pinned", agent="w").runtime == "c"
    monkeypatch.setenv("OPENCLAW_AGENT_RUNTIME", "d")
    assert host.select("acme/pinned", agent="w").runtime == "d"
    assert host.select("acme/pinned", runtime="a").runtime == "a"


@pytest.mark.anyio
@pytest.mark.parametrize(("rule", "second"), [("session", "b"), ("model", "a")])
async def test_only_the_session_rule_keeps_the_recorded_runtime(rule, second):
    async with host_with({"runtimeSelection": rule}, Probe("a"), Probe("b")) as host:
        session = host.session("s", model="acme/m1")
        await session.run("one", runtime="b")
        assert (await session.run("two")).runtime == second
        await session.reset()
        assert (await session.run("three")).runtime == "a"


@pytest.mark.anyio
async def test_leaving_the_recorded_runtime_is_a_warning_unless_the_model_was_just_chosen():
    async def is_warned():
        async with session.stream("hello") as turn:
            return any(["recorded runtime" in getattr(e, "message", "") async for e in turn])

    async with host_with({}, Probe("a"), Probe("b")) as host:
        session = host.session("s")
        await session.run("one", model="acme/m1", runtime="b")
        await session.set_model("acme/m2")
        assert not await is_warned()
        await session.run("two", runtime="b")
        assert await is_warned()


def test_a_selection_logs_one_record_with_its_fields(caplog):
    caplog.set_level(logging.INFO, "harness_host.selection")
    host = host_with({}, Probe("a", Support(True, 7, "mine")))
    fields = host.select("acme/m1", channel="telegram", access="full").to_dict()
    [record] = caplog.records
    assert (record.name, record.message) == ("harness_host.selection", "agent harness selected")
    assert {name: getattr(record, name) for name in fields} == fields
    claims = [(c["id"], c["supported"], c["priority"]) for c in fields.pop("candidates")]
    assert claims == [("a", True, 7), ("claude-cli", False, 0), ("codex", False, 0)]
    assert fields == {
        "model": "acme/m1",
        "runtime": "a",
        "reason": "claimed",
        "policy": {"runtime": "auto", "fallback": "embedded", "source": "implicit"},
        "execution": "in-process, full",
        "channel": "telegram",
    }


def test_a_refusal_is_logged_too(caplog):
    caplog.set_level(logging.INFO, "harness_host.selection")
    with pytest.raises(SelectionError) as caught:
        host_with(acme(agentRuntime={"id": "ghost"})).select("acme/m1")
    [record] = caplog.records
    assert (record.runtime, record.reason, record.error) == (None, "refused", caught.value.message)
    assert record.policy == {"runtime": "ghost", "fallback": "none", "source": "provider"}


@pytest.mark.anyio
async def test_a_route_takes_the_narrowest_of_each_setting(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "key-from-the-environment\n")
    row = {"id": "m1", "api": "anthropic-messages", "headers": {"b": "row"}}
    config = acme(
        baseUrl="http://127.0.0.1:1",
        apiKey="${ACME_KEY}",
        headers={"a": "1", "b": "2"},
        models=[row],
    ) | defaults(
        params={"x": 1, "y": 1}, models={"acme/m1": {"params": {"y": 2, "thinking": "on"}}}
    )
    async with host_with(config, probe := Probe("a")) as host:
        await host.run("hi", model="acme/m1")
    assert probe.routes[0].to_dict() == {
        "provider": "acme",
        "model": "m1",
        "api": "anthropic-messages",
        "baseUrl": "http://127.0.0.1:1",
        "apiKey": "key-from-the-environment",
        "headers": {"a": "1", "b": "row"},
        "params": {"x": 1, "y": 2},
    }


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("config", "key"), [({}, "acmes-own-key"), (acme(baseUrl="http://127.0.0.1:2"), None)]
)
async def test_a_providers_variable_goes_only_to_its_own_url(config, key, monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acmes-own-key")
    provider = Provider(id="acme", base_url="http://127.0.0.1:1", key_env="ACME_KEY")
    async with host_with(config, probe := Probe("a"), provider=provider) as host:
        await host.run("hi", model="acme/m1")
    assert probe.routes[0].api_key == key


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("provider", "problem"),
    [
        ({"apiKey": "${ACME_KEY}"}, "apiKey: the variable ACME_KEY is unset"),
        ({"apiKey": {"source": "exec", "id": "k"}}, "apiKey: only secrets from the environment"),
        ({"baseUrl": "localhost:8080"}, "baseUrl: expected a URL"),
        ({"headers": {"a": "1\r\nb: 2"}}, "headers.a: an HTTP header takes one line"),
    ],
)
async def test_a_broken_route_fails_only_its_own_turns(provider, problem):
    async with host_with(acme(**provider), probe := Probe("a")) as host:
        assert host.select("acme/m1").runtime == "a"
        with pytest.raises(ConfigError, match=f"models.providers.acme.{problem}"):
            await host.run("hi", model="acme/m1")
        await host.run("hi", model="other/m1", runtime="a")
    assert [route.provider for route in probe.routes] == ["other"]


@pytest.mark.parametrize("key", ["acme/m*", "*", "*/m1"])
def test_a_pin_on_a_glob_that_matches_nothing_is_not_dropped_in_silence(key, caplog):
    models = {ref: {"agentRuntime": {"id": "codex"}} for ref in (key, "other/*")}
    assert host_with(defaults(models=models)).select("acme/m1").runtime == "embedded"
    (warning,) = caplog.messages
    assert warning.startswith(f'agents.defaults.models["{key}"] pins no model')


def test_a_pin_from_an_unset_variable_names_the_variable():
    host = host_with(acme(agentRuntime={"id": "${UNSET}", "fallback": "embedded"}))
    with pytest.raises(ConfigError, match=r"agentRuntime\.id: the variable UNSET is unset"):
        host.select("acme/m1")
    assert host.select().runtime == "codex"
