"""llama.cpp's server with a real, tiny model, on a free loopback port."""

import json
import re
import subprocess
import threading
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import programs

APIS = ["openai-completions", "openai-responses", "anthropic-messages"]
# The model's own chat template has no place for tools.
WITH_TOOLS = ["--chat-template-file", str(Path(__file__).with_name("tools.jinja"))]


class LlamaServer:
    """Runs for the length of a `with` block. `flags` add to its own, and override them."""

    def __init__(self, *flags):
        self._command = [
            *programs.llama_server(),
            *("--model", programs.local_model(), "--port", "0", "--offline", "--no-warmup"),
            *("--threads", "1", "--parallel", "1", "--ctx-size", "2048"),
            *("--temp", "0", "--predict", "24"),
            *flags,
        ]

    def __enter__(self):
        self._process = subprocess.Popen(
            self._command,
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        self.log = []
        self._reader = threading.Thread(target=self.log.extend, args=[self._process.stdout])
        try:
            self.url = self._wait_until_listening()
        except BaseException:
            self._process.kill()
            self._process.communicate()
            raise
        self._reader.start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._reader.join()
        self._process.stdout.close()

    def _wait_until_listening(self):
        for line in self._process.stdout:
            self.log.append(line)
            if listening := re.search(r"listening on (http://\S+)", line):
                return listening[1]
        raise AssertionError("llama-server did not start:\n" + "".join(self.log))

    def get(self, path):
        with build_opener(ProxyHandler({})).open(self.url + path) as reply:
            return json.load(reply)

    def config(self, runtime="embedded", command=None, *, api="openai-responses", **provider):
        """A config for `Host` whose default model is this one. `provider` holds more settings."""
        base_url = self.url if api == "anthropic-messages" else f"{self.url}/v1"
        provider = {"baseUrl": base_url, "api": api, "agentRuntime": {"id": runtime}, **provider}
        return {
            "models": {"providers": {"local": provider}},
            "agents": {"defaults": {"model": "local/smollm2"}},
            "harnesses": {runtime: {"command": command}} if command else {},
        }
