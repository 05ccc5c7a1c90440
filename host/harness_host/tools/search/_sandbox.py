"""Runs one piece of a model's code in pydantic-monty. A script, never imported by the host.

It reads a job as a JSON line, writes a `call` line for each tool call and reads its result, and
ends with a `done` line. It is a child because a busy Monty worker can be stopped in no other way,
and would outlive a host that was killed.
"""

import json
from contextlib import suppress
from functools import partial
from typing import Any

import pydantic_monty as monty


def send(**message: Any) -> None:
    print(json.dumps(message), flush=True)


def call_tool(name: str, arguments: dict[str, Any] | None = None, /, **keywords: Any) -> Any:
    if not (isinstance(name, str) and isinstance(arguments, dict | None)):
        raise TypeError(f"pass the arguments of {name} by keyword")
    call = {"type": "call", "name": name, "arguments": {**(arguments or {}), **keywords}}
    # Refuse here, where the code can see the error, whatever strict JSON cannot hold.
    send(**json.loads(json.dumps(call, allow_nan=False, ensure_ascii=False).encode()))
    result = json.loads(input())
    if result["isError"]:
        raise RuntimeError(result["text"])
    with suppress(ValueError):
        if result["text"].startswith(("{", "[")):
            return json.loads(result["text"])
    return result["text"]


def run(job: dict[str, Any], printed: monty.CollectString) -> Any:
    functions = {name.replace("-", "_"): partial(call_tool, name) for name in job["tools"]}
    limits = monty.ResourceLimits(
        max_feed_duration_secs=job["seconds"],
        max_total_sleep_secs=job["seconds"],
        max_memory=job["memoryBytes"],
        max_suspensions=1000 + 2 * job["calls"],
    )
    with monty.Monty(min_processes=0) as pool, pool.checkout(limits=limits) as session:
        return session.feed_run(
            job["code"],
            external_lookup={**functions, "call_tool": call_tool},
            print_callback=printed,
        )


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError):
        return repr(value)


def clip(text: str, limit: int) -> str:
    data = text.encode(errors="replace")
    note = f"\n[cut at {limit} bytes]" if len(data) > limit else ""
    return data[:limit].decode(errors="ignore") + note


def main() -> None:
    job, printed = json.loads(input()), monty.CollectString()
    answer = problem = ""
    try:
        answer = as_text(run(job, printed))
    except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
        problem = error.display()
    except monty.MontyError as error:
        problem = str(error)
    parts = (clip(text, job["outputBytes"]) for text in (printed.output + answer, problem) if text)
    send(type="done", text="\n".join(parts), failed=bool(problem))


if __name__ == "__main__":
    main()
