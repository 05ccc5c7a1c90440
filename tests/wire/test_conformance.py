import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from harness_protocol.conformance import CHECK_NAMES, Scenarios, assert_conforms, check_harness
from harness_protocol.errors import InputError
from programs import HARNESS_HOST
from wire.support import ECHO_PY, HERE, write_json

# A loaded machine may be slow to start a program.
PLAIN = Scenarios(request_timeout_seconds=30)
SCENARIOS = replace(
    PLAIN,
    busy="busy",
    tool="tool",
    native_tool="native",
    write="write",
    approval="approval",
    question="question",
    structured="structured",
    recall="recall",
    image="image",
    command="run {command}",
)
OTHER_WAYS = [
    "handshake/name",
    "handshake/access",
    "recall/first",
    "recall/missed",
    "recall/rebuilt",
    "questions/deaf",
    "concurrent-turns/interrupt",
    "event-order/unfinished",
    "os-sandbox/read-only",
]


def broken(fault):
    return [sys.executable, "-S", HERE / "broken.py", fault]


def named(report, status):
    return [check.name for check in report.checks if check.status == status]


def command(*words):
    argv = [HARNESS_HOST, "conformance", *map(str, words)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=100)


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_sound_harness_passes_every_check():
    report = await check_harness(broken("nothing"), SCENARIOS)
    assert [check for check in report.checks if check.status != "passed"] == []
    assert named(report, "passed") == list(CHECK_NAMES)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [*CHECK_NAMES, *OTHER_WAYS])
def test_each_check_catches_the_harness_that_breaks_it(fault):
    check = fault.partition("/")[0]
    with pytest.raises(AssertionError, match=f"^the harness does not conform\n{check}: "):
        assert_conforms(broken(fault), SCENARIOS, only=[check])


def test_a_harness_may_not_report_a_host_tool():
    with pytest.raises(AssertionError, match="valid-messages: only the host reports its tool"):
        assert_conforms(
            broken("valid-messages/host-tool"), SCENARIOS, only=["host-tools", "valid-messages"]
        )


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
    report = assert_conforms(broken("approvals"), PLAIN, only=untried)
    assert named(report, "not_tested") == untried
    assert "`approval` prompt" in report["approvals"].detail


def test_a_scenario_that_does_not_do_its_job_proves_nothing():
    scenarios = replace(SCENARIOS, busy="hello", write="hello", command="hello")
    unproven = ["interrupt", "native-tool-hooks", "approvals", "access", "os-sandbox", "env"]
    report = assert_conforms(broken("hides-tools"), scenarios, only=unproven)
    assert named(report, "not_tested") == unproven


@pytest.mark.anyio
async def test_a_busy_turn_that_has_answered_is_not_blamed_for_ending(puppet):
    busy = "say('done'); interrupted.wait(0.2); end()"
    scenarios = replace(PLAIN, prompt="answer('hello')", busy=busy)
    report = await check_harness(puppet.command(), scenarios, only=["interrupt"])
    assert report["interrupt"].status == "not_tested"
    assert "ended by itself" in report["interrupt"].detail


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


@pytest.mark.parametrize("words", [[], ["--", "no-such-program"], ["--only", "nope", *ECHO_PY]])
def test_a_wrong_command_line_exits_2(words):
    done = command(*words)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr


def test_a_scenario_file_with_no_end_is_refused():
    with pytest.raises(InputError, match="over the limit"):
        Scenarios.load("/dev/zero")
