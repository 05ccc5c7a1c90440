"""A stand-in for the Claude CLI, for what the real one cannot be made to do.

    python stand_in.py LOG [NAME=VALUE...] CLI_FLAGS...

A prompt that names a function of `PLAYS` gets that behaviour. Any other is echoed.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid

LOG = sys.argv[1]
OPTIONS = dict(word.split("=", 1) for word in sys.argv[2:] if not word.startswith("-"))
VERSION = OPTIONS.get("version", "2.1.358")
KEY_PIPE = os.environ.get("CLAUDE_CODE_API_KEY_FILE_DESCRIPTOR")
KEY = KEY_PIPE and os.read(int(KEY_PIPE), 4096).decode()
state = "idle"


def log(**record):
    with open(LOG, "a") as file:
        print(json.dumps(record), file=file)


def send(type, times=1, **fields):
    line = json.dumps({"type": type, "uuid": str(uuid.uuid4()), **fields})
    print("\n".join([line] * times), flush=True)


def stream(text, **more):
    event = {"type": "content_block_delta", "index": 0, "delta": {"text": text}}
    send("stream_event", event=event, **more)


def say(text, **more):
    send("assistant", message={"content": [{"type": "text", "text": text}]}, **more)


def use(name, **arguments):
    block = {"type": "tool_use", "id": "use-1", "name": name, "input": arguments}
    send("assistant", message={"content": [block]})


def ask(subtype, **fields):
    send("control_request", request_id="ask-1", request={"subtype": subtype, **fields})
    return json.loads(sys.stdin.readline())["response"]


def finish(prompt, text="done", **more):
    say(text, **more)
    send("result", user_message_uuids=[prompt], **more)


def crash_in_tool(prompt):
    use("Bash", command="make")
    sys.exit("out of memory")


def crash_after_host_tool(prompt):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "charge"}}
    ask("mcp_message", server_name="host", message=call)
    sys.exit(1)


def freeze(prompt):
    stream("So far")
    time.sleep(600)


def stubborn(prompt):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log(grandchild=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    freeze(prompt)


def lose_result(prompt):
    global state
    say("the answer")
    state = "idle"


def noisy(prompt):
    sys.stdout.buffer.write(b"Welcome!\n\xff\xfe\n[1]\n")
    sys.stderr.write("x" * 5_000_000)
    finish(prompt)


def novel(prompt):
    send("weather", sky="blue")
    send("system", subtype="tide", attempt="third", status={})
    send("assistant", message={"content": [{"type": "oracle_result", "content": {"code": 1}}]})
    finish(prompt, ask("teleport")["subtype"], colour="new")


def foreign(prompt):
    finish(prompt, "a subagent's answer", parent_tool_use_id="use-0")
    send("result", user_message_uuids=["an-earlier-prompt"], is_error=True)
    send("result", origin={"kind": "task-notification"})
    finish(prompt, "mine")


def twice(prompt):
    stream("once", times=2)
    finish(prompt, "once", times=2, usage={"input_tokens": 5, "output_tokens": 1})


def compact_tersely(prompt):
    for _ in range(2):
        send("system", subtype="status", status="compacting")
    send("system", subtype="compact_boundary")
    send("system", subtype="compact_boundary")
    lose_result(prompt)


def abort(prompt):
    send("result", is_error=True, terminal_reason="aborted_streaming")


def spent(prompt):
    send("rate_limit_event", rate_limit_info={"status": "rejected"})
    send("system", subtype="api_retry", error="rate_limit", error_status=429, retry_delay_ms=500)


def malformed(prompt):
    send("assistant", message=7)


def big(prompt):
    finish(prompt, "x" * (20 << 20))


def too_big(prompt):
    finish(prompt, "x" * (65 << 20))


PLAYS = (
    *(crash_in_tool, crash_after_host_tool, freeze, stubborn, lose_result, noisy, novel),
    *(foreign, twice, compact_tersely, abort, spent, malformed, big, too_big),
)


def greeting():
    has_credential = "login" in OPTIONS or KEY
    return {
        "claude_code_version": VERSION or None,
        "hook_on_failure_supported": "fail_open" not in OPTIONS,
        "account": {} if has_credential else {"tokenSource": "none"},
        "session_state": state,
    }


def main():
    global state
    if "--version" in sys.argv:
        print(OPTIONS.get("banner", ""), f"{VERSION} (Claude Code)", sep="\n")
        return
    mute = "mute" in OPTIONS or os.path.exists(OPTIONS.get("mute_if", ""))
    log(pid=os.getpid())
    time.sleep(float(OPTIONS.get("start_seconds", 0)))
    if "banner" in OPTIONS:
        print(OPTIONS["banner"], flush=True)
    if "refuse" in OPTIONS:
        sys.exit(OPTIONS["refuse"])
    for line in sys.stdin:
        frame = json.loads(line)
        if frame["type"] == "user":
            state, text = "running", frame["message"]["content"]
            log(prompt=text, key=KEY)
            play = next((play for play in PLAYS if play.__name__ == text), None)
            play(frame["uuid"]) if play else finish(frame["uuid"], text)
        elif not mute:
            reply = {"subtype": "success", "request_id": frame["request_id"]}
            send("control_response", response={**reply, "response": greeting()})


main()
