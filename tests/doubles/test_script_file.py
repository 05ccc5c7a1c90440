"""Scripts as JSON files, and the scripted model as a command."""

import json
import os
import signal
import socket
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import jsonschema
import pytest

import programs
from cli.support import HOSTILE, cli, configure, start
from harness_protocol import script
from harness_protocol.errors import InputError
from harness_protocol.script_file import read_script, script_schema

EVERY_STEP = [
    ({"say": "a", "deltas": 2, "labelled": False}, script.say("a", deltas=2, labelled=False)),
    ({"comment": "Grüße", "pace": 0.5}, script.comment("Grüße", pace=0.5)),
    ({"partial": "a"}, script.partial("a")),
    ({"deltas": 1, "think": "a"}, script.think("a", deltas=1)),
    ({"plan": ["a", "b"], "done": 1}, script.plan("a", "b", done=1)),
    (
        {"shell": "ls", "approval": "why", "output": "a", "exitCode": 2},
        script.shell("ls", approval="why", output="a", exit_code=2),
    ),
    ({"patch": "a.txt", "content": "b"}, script.patch("a.txt", "b")),
    ({"question": "Which?", "options": ["a"]}, script.question("Which?", "a")),
    ({"call": "f", "arguments": {"say": 1}}, script.call("f", say=1)),
    ({"call": "f", "arguments": "{oops"}, script.call("f", "{oops")),
    ({"together": [{"call": "f"}]}, script.together(script.call("f"))),
    ({"usage": [5, 3], "cached": 2, "reasoning": 1}, script.usage(5, 3, cached=2, reasoning=1)),
    ({"reroute": "m"}, script.reroute("m")),
    ({"empty": True}, script.empty()),
    (
        {"fail": 429, "code": "c", "message": "m", "retryAfter": 2, "inStream": True},
        script.fail(429, "c", message="m", retry_after=2, in_stream=True),
    ),
    ({"cut": True}, script.cut()),
    ({"pause": 1}, script.pause(1)),
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gives_the_steps_that_python_makes(home, encoding):
    written, steps = map(list, zip(*EVERY_STEP, strict=True))
    text = json.dumps(written, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (home / "s.json").write_bytes(text.encode(encoding))
    assert read_script(home / "s.json") == steps
    jsonschema.validate(written, script_schema())


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"sey": "a"}, "unknown step 'sey'; did you mean 'say'"),
        ({"zzz": 1}, "unknown step 'zzz'; the steps are say, comment"),
        ({"say": 1}, "Expected `str`, got `int`"),
        ({"say": "a", "dletas": 1}, "unknown field `dletas`"),
        ({"say": "a", "think": "b"}, "both say and think"),
        ({"patch": "a"}, "missing required field `content`"),
        ({"pause": -1}, ">= 0"),
        ({"fail": 429, "retryAfter": "1\r\nX: y"}, "retryAfter"),
        ({"together": [{"cal": "f"}]}, "unknown step 'cal'"),
        ("say", "must be an object"),
        ({}, "must be an object"),
    ],
)
def test_the_reader_and_the_schema_refuse_a_bad_step(home, step, cause):
    (home / "s.json").write_text(json.dumps(written := [{"think": "hm"}, step]))
    with pytest.raises(InputError, match=rf"s\.json, step 2 .*{cause}"):
        read_script(home / "s.json")
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(written, script_schema())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ('[\n{"say": "a"},]', "line 2 column"),
        ('{"say": "a"}', "must be a list"),
        ('[{"together": [{"say": "a"}]}]', "only steps that use a tool"),
    ],
)
def test_the_command_refuses_a_bad_script_before_it_listens(home, text, cause):
    if text is not None:
        (home / "s.json").write_text(text)
    done = cli("scripted-model", "--script", home / "s.json")
    assert (done.returncode, done.stdout, cause in done.stderr) == (2, "", True)


@contextmanager
def serving(home, steps, *words):
    (home / "s.json").write_text(json.dumps(steps))
    with start("scripted-model", "--script", str(home / "s.json"), *words) as server:
        try:
            yield server
        finally:
            server.kill()


def ask(url, prompt):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    with urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as reply:
        return json.load(reply)["choices"][0]["message"]["content"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_prints_its_url_logs_each_request_and_stops_on_a_signal(home, stop):
    steps = [{"wait": "go"}, {"say": "Hello"}, {"wait": "never"}]
    with serving(home, steps, "--log", str(home / "log")) as server, ThreadPoolExecutor() as pool:
        url = server.stdout.readline().decode().strip()
        answer = pool.submit(ask, url, HOSTILE)
        assert b"\x1b" not in (line := server.stderr.readline())
        assert (b"/v1/chat/completions m" in line, answer.done()) == (True, False)
        (home / "go").touch()
        assert answer.result() == "Hello"
        pool.submit(ask, url, "held")
        server.stderr.readline()
        server.send_signal(stop)
        assert server.wait() == 0
    rows = [json.loads(line) for line in (home / "log").read_text().splitlines()]
    assert [(row["prompt"], row["api"]) for row in rows] == [
        (prompt, "openai-completions") for prompt in (HOSTILE, "held")
    ]


def test_a_port_that_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = cli("scripted-model", "--port", taken.getsockname()[1])
    assert (done.returncode, "Address already in use" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "client", ["host", "codex", pytest.param("claude", marks=pytest.mark.natives)]
)
def test_the_printed_settings_point_each_program_at_it(home, workspace, client):
    with serving(home, [{"think": "hm"}, {"say": "Scripted hello"}], "--json") as server:
        settings, env = json.loads(server.stdout.readline()), dict(os.environ)
        if client == "host":
            command = [programs.HARNESS_HOST, "run", "--config", configure(settings["config"])]
        elif client == "codex":
            command = [programs.codex()[0], *settings["codex"]["args"], "exec"]
            command += ["--skip-git-repo-check"]
        else:
            command, env = [*programs.claude(), "--print"], env | settings["claude"]["env"]
        said = subprocess.check_output(
            [*command, "Hi"], env=env, cwd=workspace, stdin=subprocess.DEVNULL, text=True
        )
    assert said.strip() == "Scripted hello"


@pytest.mark.natives
def test_a_node_test_scripts_both_doubles(home):
    path = os.pathsep.join((os.path.dirname(programs.HARNESS_HOST), programs.PATH))
    test = programs.ROOT / "examples" / "doubles.test.mjs"
    ran = subprocess.run(
        [programs.NODE, "--test", "--test-reporter=tap", test],
        env={**os.environ, "PATH": path},
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, "# pass 2\n" in ran.stdout) == (0, True), ran.stdout + ran.stderr
