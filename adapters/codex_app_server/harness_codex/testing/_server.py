"""The fake's request dispatch, and its methods for the handshake, the account and threads."""

import os
import sys
from collections.abc import Callable

from harness_codex.testing._control import Director
from harness_codex.testing._hooks import list_hooks
from harness_codex.testing._steps import Json
from harness_codex.testing._threads import Thread, gone, held, is_before, text_of
from harness_codex.testing._turn import token_usage
from harness_codex.testing._turn_methods import Turns
from harness_codex.testing._wire import Refusal, Wire

_MODEL = {
    "id": "gpt-5.5",
    "model": "gpt-5.5",
    "displayName": "GPT-5.5",
    "description": "A scripted model.",
    "hidden": False,
    "isDefault": True,
    "defaultReasoningEffort": "medium",
    "supportedReasoningEfforts": [
        {"reasoningEffort": effort, "description": effort}
        for effort in ("low", "medium", "high", "xhigh")
    ],
}
_LOGIN = {"type": "chatgpt", "email": "user@example.com", "planType": "plus"}
_RAN = {"exitCode": 0, "stdout": "", "stderr": ""}  # The host only tries the sandbox with it.
_IGNORED = {"initialize": "no-handshake", "thread/start": "no-thread"}


class Server:
    """Answers the host's requests as `codex app-server` would.

    `overrides` are the settings that were given with `-c`.
    """

    def __init__(self, wire: Wire, director: Director, overrides: Json) -> None:
        self._wire, self._director, self._overrides = wire, director, overrides
        self._faults = set(director.settings.faults)
        self._old = is_before(director.settings.version, 167)
        self._account: Json | None = _LOGIN if director.settings.logged_in else None
        self._capabilities: Json | None = None
        self._threads: dict[str, Thread] = {}
        turns = Turns(wire, director)
        self._methods: dict[str, Callable[[Json], None]] = {
            "initialize": self._initialize,
            "account/read": self._read_account,
            "account/login/start": self._log_in,
            # With no answer, the host would apply the settings of whoever runs the test.
            "config/read": lambda request: wire.reply(request, {"config": {}, "origins": {}}),
            "command/exec": lambda request: wire.reply(request, _RAN),
            "model/list": lambda request: wire.reply(request, {"data": [_MODEL]}),
            "thread/start": self._start,
            "thread/resume": self._resume,
            "thread/fork": self._fork,
            "thread/read": self._read,
            "thread/turns/list": self._list_turns,
            "thread/unsubscribe": self._unsubscribe,
            "thread/inject_items": self._inject,
            "thread/backgroundTerminals/clean": lambda request: wire.reply(request, {}),
            "thread/compact/start": lambda request: turns.compact(request, self._loaded(request)),
            "turn/start": lambda request: turns.start(request, self._loaded(request)),
            "turn/interrupt": lambda request: turns.interrupt(request, self._loaded(request)),
            "turn/steer": lambda request: turns.steer(request, self._loaded(request)),
        }
        if not self._old:
            self._methods["hooks/list"] = self._list_hooks

    def handle(self, message: Json) -> None:
        method = message["method"]
        if "id" not in message or _IGNORED.get(method) in self._faults:
            return
        try:
            if method not in self._methods:
                raise Refusal(f"Invalid request: unknown variant `{method}`")
            if self._capabilities is None and method != "initialize":
                raise Refusal("Not initialized")
            self._methods[method](message)
        except KeyError as missing:
            refusal = Refusal(f"Invalid request: missing field `{missing.args[0]}`")
            self._wire.refuse(message, refusal)
        except Refusal as refusal:
            self._wire.refuse(message, refusal)

    def greet(self, params: Json) -> None:
        self._capabilities = params.get("capabilities") or {}
        self._wire.muted = frozenset(self._capabilities.get("optOutNotificationMethods") or ())

    def _initialize(self, request: Json) -> None:
        if self._capabilities is not None:
            raise Refusal("Already initialized")
        client, version = request["params"]["clientInfo"], self._director.settings.version
        product = f"{client['name']}/{version}" if version else client["name"]
        caller = f"{client['name']}; {client['version']}"
        self.greet(request["params"])
        result = {
            "userAgent": f"{product} (Fake 1.0.0; x86_64) xterm ({caller})",
            "codexHome": os.environ.get("CODEX_HOME", os.getcwd()),
            "platformFamily": "unix",
            "platformOs": sys.platform,
        }
        self._wire.reply(request, result)

    def _read_account(self, request: Json) -> None:
        stock = self._overrides.get("model_provider", "openai") == "openai"
        account = self._account if stock else None
        self._wire.reply(request, {"account": account, "requiresOpenaiAuth": stock})

    def _log_in(self, request: Json) -> None:
        if request["params"]["type"] != "apiKey":
            raise Refusal("the fake app-server logs in only with an API key")
        self._account = {"type": "apiKey"}
        self._wire.reply(request, self._account)
        self._wire.notify("account/login/completed", {"loginId": None, "success": True})
        self._wire.notify("account/updated", {"authMode": "apikey", "planType": None})

    def _list_hooks(self, request: Json) -> None:
        is_of_thread = "threadId" in request["params"]
        config = self._loaded(request).options.get("config", {}) if is_of_thread else {}
        found = {"hooks": list_hooks(self._overrides | config), "errors": [], "warnings": []}
        folders = request["params"].get("cwds") or [os.getcwd()]
        self._wire.reply(request, {"data": [{"cwd": cwd, **found} for cwd in folders]})

    def _start(self, request: Json) -> None:
        if "overloaded" in self._faults:
            self._faults.remove("overloaded")
            raise Refusal("Server overloaded; retry later.", -32001)
        params = request["params"]
        if params.get("dynamicTools") and not (self._capabilities or {}).get("experimentalApi"):
            raise Refusal("thread/start.dynamicTools requires experimentalApi capability")
        thread = Thread(self._director, self._overrides)
        thread.start(params)
        self._threads[thread.id] = thread
        self._wire.reply(request, thread.describe_opened())
        self._wire.notify("thread/started", {"thread": thread.describe()})

    def _resume(self, request: Json) -> None:
        params = request["params"]
        thread_id = params["threadId"]
        if "thread-held" in self._faults:
            raise held(thread_id)
        thread = self._threads.get(thread_id) or Thread(self._director, self._overrides, thread_id)
        if "thread-gone" in self._faults or not thread.is_stored:
            raise gone(thread_id)
        if thread_id not in self._threads:
            thread.resume(params)
        elif not thread.subscribed:
            thread.configure(params)
        self._threads[thread_id], thread.subscribed = thread, True
        self._wire.reply(request, thread.describe_opened(with_turns=not params.get("excludeTurns")))
        if thread.total["totalTokens"]:
            ids = {"threadId": thread_id, "turnId": next(reversed(thread.turns))}
            self._wire.notify(
                "thread/tokenUsage/updated", {**ids, "tokenUsage": token_usage(thread)}
            )

    def _fork(self, request: Json) -> None:
        thread = Thread(self._director, self._overrides)
        thread.fork(self._known(request), request["params"])
        self._threads[thread.id] = thread
        self._wire.reply(request, thread.describe_opened())

    def _loaded(self, request: Json) -> Thread:
        thread_id = request["params"]["threadId"]
        if thread_id not in self._threads:
            raise Refusal(f"thread not found: {thread_id}")
        return self._threads[thread_id]

    def _known(self, request: Json) -> Thread:
        thread_id = request["params"]["threadId"]
        if thread_id in self._threads:
            return self._threads[thread_id]
        thread = Thread(self._director, self._overrides, thread_id)
        if not thread.is_stored:
            raise Refusal(f"thread not loaded: {thread_id}")
        thread.load()
        thread.status = {"type": "notLoaded"}
        return thread

    def _read(self, request: Json) -> None:
        thread, with_turns = self._known(request), bool(request["params"].get("includeTurns"))
        if with_turns and thread.options["ephemeral"]:
            raise Refusal("ephemeral threads do not support includeTurns")
        self._wire.reply(request, {"thread": thread.describe(with_turns=with_turns)})

    def _list_turns(self, request: Json) -> None:
        thread = self._known(request)
        if thread.options["ephemeral"]:
            raise Refusal("ephemeral threads do not support thread/turns/list")
        newest_first = list(thread.turns.values())[::-1]
        self._wire.reply(request, {"data": newest_first[: request["params"].get("limit")]})

    def _unsubscribe(self, request: Json) -> None:
        thread = self._threads.get(request["params"]["threadId"])
        if thread is None:
            self._wire.reply(request, {"status": "notLoaded"})
            return
        status = "unsubscribed" if thread.subscribed else "notSubscribed"
        thread.subscribed = False
        config = self._overrides | thread.options.get("config", {})
        at_once = not self._old and config.get("thread_unload_delay_secs") == 0
        unloads = at_once and self._director.threads is not None
        if unloads:
            self._threads.pop(thread.id).unload()
        self._wire.reply(request, {"status": status})
        if unloads:
            self._wire.notify("thread/closed", {"threadId": thread.id})

    def _inject(self, request: Json) -> None:
        thread = self._loaded(request)
        for item in request["params"]["items"]:
            if item["type"] == "message":
                thread.record(message=(item["role"], text_of(item["content"])))
        self._wire.reply(request, {})
