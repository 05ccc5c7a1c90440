"""The conformance kit's report and its command. test_conformance_rules.py has the faults."""

import json
import subprocess
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from harness_protocol.conformance import (
    CheckResult,
    ConformanceReport,
    Scenarios,
    assert_conforms,
    check_harness,
)
from harness_protocol.errors import InputError
from programs import HARNESS_HOST
from wire.kit_support import PLAIN, SCENARIOS, broken, named
from wire.support import ECHO_PY, write_json


def command(*words):
    argv = [HARNESS_HOST, "conformance", *map(str, words)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=100)


def test_the_assertion_names_the_check_and_the_rule_and_shows_the_message():
    with pytest.raises(AssertionError) as caught:
        assert_conforms(
            broken("host-tool-events"), SCENARIOS, only=["host-tools", "valid-messages"]
        )
    *text, message = str(caught.value).splitlines()
    assert text == [
        "the harness does not conform",
        "valid-messages: only the host reports its tool conformance_lookup",
        "rule host-tool-events: Emit no tool events for a host tool.",
    ]
    assert json.loads(message.removeprefix("< "))["params"]["event"]["type"] == "tool_started"


def test_a_report_of_a_leaked_key_does_not_repeat_it():
    route = replace(PLAIN.route, api_key="sk-made-up-key")
    with pytest.raises(AssertionError, match=r'"apiKey": "\[redacted\]"') as caught:
        assert_conforms(broken("key-not-sent"), replace(PLAIN, route=route), only=["key-secrecy"])
    assert route.api_key not in str(caught.value)


@pytest.mark.parametrize(
    ("recall", "status"),
    [("answer(ask('session/history'))", "passed"), ("answer('I forget')", "failed")],
)
@pytest.mark.anyio
async def test_a_harness_that_keeps_nothing_recalls_from_the_hosts_history(puppet, recall, status):
    scenarios = replace(PLAIN, prompt="answer('hello')", recall=recall)
    report = await check_harness(puppet.command(), scenarios, only=["resume", "recall"])
    assert (report["resume"].status, report["recall"].status) == ("not_tested", status)


@pytest.mark.slow
def test_the_examples_conform(echo):
    report = assert_conforms(echo, PLAIN)
    assert (report.name, report.version) == ("echo", "1.0.0")
    assert {"turn", "big-input", "non-ascii-input", "reset"} < set(named(report, "passed"))


def test_a_claim_with_no_scenario_is_not_tested():
    untried = ["interrupt", "recall", "approvals", "images", "honest-claims"]
    report = assert_conforms(broken("approval-obeyed"), PLAIN, only=untried)
    assert named(report, "not_tested") == untried
    assert (
        report["approvals"].detail == "the scenarios have no `approval` prompt; to test it, add one"
    )


@pytest.mark.slow
def test_a_scenario_that_does_not_do_its_job_proves_nothing():
    idle = dict.fromkeys(["busy", "write", "command"], "hello")
    scenarios = replace(SCENARIOS, **idle, native_tool="list", approval="list")
    unproven = ["interrupt", "native-tool-hooks", "approvals", "access", "os-sandbox", "env"]
    report = assert_conforms(broken("every-call-reported"), scenarios, only=unproven)
    assert named(report, "not_tested") == unproven


@pytest.mark.anyio
async def test_a_busy_turn_that_has_answered_is_not_blamed_for_ending(puppet):
    busy = "say('done'); interrupted.wait(0.2); end()"
    scenarios = replace(PLAIN, prompt="answer('hello')", busy=busy)
    report = await check_harness(puppet.command(), scenarios, only=["interrupt"])
    assert report["interrupt"].status == "not_tested"
    assert "ended by itself" in report["interrupt"].detail


@pytest.mark.anyio
async def test_a_harness_may_refuse_an_option_that_it_claims(puppet):
    refuse = "end(status='failed', error={'kind': 'selection', 'message': 'not here'})"
    scenarios = replace(PLAIN, prompt="answer('hello')", recall=refuse)
    claims = {"projectInstructions": True, "skills": True}
    only = ["project-instructions", "skills"]
    report = await check_harness(puppet.command(claims), scenarios, only=only)
    assert named(report, "not_tested") == only


@pytest.mark.anyio
async def test_a_schema_failure_names_the_field(puppet):
    scenarios = replace(PLAIN, prompt="emit('text_delta', itemId=7, text='x'); end()")
    report = await check_harness(puppet.command(), scenarios, only=["valid-messages"])
    assert "$.params.event.itemId: 7 is not of type 'string'" in report["valid-messages"].detail


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("program", "seconds", "why"),
    [
        (["cat"], 30, "refused initialize"),
        (["sleep", "600"], 0.1, "did not answer initialize within 0.1 s; flush each line"),
        (["sh", "-c", "echo no licence >&2; exit 3"], 30, "no licence"),
    ],
)
async def test_a_program_that_is_no_harness_fails_and_passes_nothing(program, seconds, why):
    report = await check_harness(program, Scenarios(request_timeout_seconds=seconds))
    assert not report.ok
    assert why in report["handshake"].detail
    assert named(report, "passed") == []


@pytest.mark.parametrize("text", ['{"bussy": "x"}', '{"busy": 1}', "{", "[]"])
def test_bad_scenarios_are_refused(home, text):
    (home / "s.json").write_text(text)
    with pytest.raises(InputError, match=r"s\.json.*nativeTool"):
        Scenarios.load(home / "s.json")


def test_the_command_prints_a_table_and_fails_cat():
    done = command("--", "cat")
    assert done.returncode == 1
    assert "✗ failed      handshake" in done.stdout
    assert "0 passed" in done.stdout


def test_the_command_prints_json_and_reads_scenarios(home):
    file = write_json(home / "s.json", {"nativeTool": "native", "requestTimeoutSeconds": 30})
    only = ["--only", "native-tool-hooks"]
    done = command("--json", "--scenarios", file, *only, "--", *broken("nothing"))
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True)
    assert [(check["name"], check["status"]) for check in report["checks"]][-1] == (
        "native-tool-hooks",
        "passed",
    )


def test_the_command_writes_junit_whatever_the_harness_printed(home):
    file = write_json(home / "s.json", {"requestTimeoutSeconds": 30})
    only, path = ["--only", "images", "--only", "clean-stdout"], home / "reports" / "junit.xml"
    done = command("--junit", path, "--scenarios", file, *only, "--", *broken("only-messages"))
    assert done.returncode == 1
    assert "\x1b" not in done.stdout
    [suite] = ElementTree.parse(path).getroot()
    assert [suite.get(count) for count in ("tests", "failures", "skipped")] == ["4", "1", "1"]
    assert {case.get("name"): [part.tag for part in case] for case in suite} == {
        "handshake": [],
        "turn": [],
        "images": ["skipped"],
        "clean-stdout": ["failure"],
    }
    failure = suite.find("*/failure")
    assert failure.get("type") == "only-messages"
    assert failure.text.endswith(r"< debug: \x00\x1b[31m\xff]]><thinking")


def test_junit_is_well_formed_for_any_name_and_text():
    odd = '\ud800\uffff\x0b"<&'
    checks = (CheckResult("turn", "failed", odd), CheckResult("ping", "not_tested", odd))
    report = ConformanceReport(ok=False, name=odd, version="1", checks=checks)
    root = ElementTree.fromstring(report.to_junit().encode())
    assert root.find("*/*/failure").text == '\\ud800\\uffff\\x0b"<&'


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["--", "no-such-program"],
        ["--only", "nope", *ECHO_PY],
        ["--junit", "/dev/null/junit.xml", *ECHO_PY],
    ],
)
def test_a_wrong_command_line_exits_2(words):
    done = command(*words)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr


def test_a_scenario_file_with_no_end_is_refused():
    with pytest.raises(InputError, match="over the limit"):
        Scenarios.load("/dev/zero")
