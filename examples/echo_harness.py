"""A whole harness. Try it: harness-host conformance -- python echo_harness.py"""

from harness_protocol import ACCESS_LEVELS, AttemptResult, Contract, Harness, Support, events, serve


class Echo(Harness):
    id, version = "echo", "1.0.0"
    contract = Contract(native_tools=False, access=ACCESS_LEVELS)  # It never touches a file.

    def supports(self, route, *, pinned):
        return Support(True)

    async def run(self, attempt, host):
        host.emit(events.Message("answer", f"echo: {attempt.prompt}"))
        return AttemptResult(replay_safe=True)


if __name__ == "__main__":
    serve(Echo())
