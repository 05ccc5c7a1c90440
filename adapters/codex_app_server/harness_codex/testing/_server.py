"""The fake's request dispatch, its handshake, and the methods whose answer never changes."""

import os
import sys
from collections.abc import Callable

from harness_codex.testing._account import Account
from harness_codex.testing._control import Director
from harness_codex.testing._goals import Goals
from harness_codex.testing._hooks import list_hooks
from harness_codex.testing._params import check_params
from harness_codex.testing._steps import Json
from harness_codex.testing._store import FileStore, MemoryStore
from harness_codex.testing._thread_methods import Threads
from harness_codex.testing._threads import is_before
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
_NOTHING: Json = {"data": [], "nextCursor": None}
_FIXED: dict[str, Json] = {
    # With no answer, the host would apply the settings of whoever runs the test.
    "config/read": {"config": {}, "origins": {}},
    "configRequirements/read": {"requirements": None},
    # The host only tries the sandbox with it.
    "command/exec": {"exitCode": 0, "stdout": "", "stderr": ""},
    "model/list": {"data": [_MODEL], "nextCursor": None},
    "mcpServerStatus/list": _NOTHING,
    "permissionProfile/list": _NOTHING,
    "skills/extraRoots/set": {},
    "thread/backgroundTerminals/clean": {},
    "thread/backgroundTerminals/list": _NOTHING,
}
_ONLY_NEW = (
    *("hooks/list", "permissionProfile/list", "skills/extraRoots/set", "thread/delete"),
    *("thread/backgroundTerminals/list", "thread/items/list"),
    *("thread/goal/clear", "thread/goal/get", "thread/goal/set"),
)
_IGNORED = {"initialize": "no-handshake", "thread/start": "no-thread"}


class Server:
    """Answers the host's requests as `codex app-server` would.

    `overrides` are the settings that were given with `-c`.
    """

    def __init__(self, wire: Wire, director: Director, overrides: Json) -> None:
        self._wire, self._director, self._overrides = wire, director, overrides
        self._faults = set(director.settings.faults)
        self._capabilities: Json | None = None
        store = FileStore(director.threads) if director.threads else MemoryStore()
        turns = Turns(wire, director)
        self._threads = Threads(wire, director, store, overrides, turns.stop)
        self._methods = self._table(Account(wire, director.settings, store, overrides), turns)
        if is_before(director.settings.version, 167):
            for method in _ONLY_NEW:
                del self._methods[method]

    def _table(self, account: Account, turns: Turns) -> dict[str, Callable[[Json], None]]:
        threads, goals = self._threads, Goals(self._wire, self._threads, turns)
        return {
            **dict.fromkeys(_FIXED, lambda asked: self._wire.reply(asked, _FIXED[asked["method"]])),
            "initialize": self._initialize,
            "hooks/list": self._list_hooks,
            "skills/list": lambda request: self._reply_by_folder(request, skills=[]),
            "account/read": account.read,
            "account/rateLimits/read": account.read_limits,
            "account/login/start": account.log_in,
            "account/login/cancel": account.cancel,
            "account/logout": account.log_out,
            "thread/start": self._start,
            "thread/resume": threads.resume,
            "thread/fork": threads.fork,
            "thread/read": threads.read,
            "thread/list": threads.list,
            "thread/loaded/list": threads.list_loaded,
            "thread/turns/list": threads.list_turns,
            "thread/items/list": threads.list_items,
            "thread/name/set": threads.set_name,
            "thread/archive": threads.archive,
            "thread/unarchive": threads.unarchive,
            "thread/delete": threads.delete,
            "thread/unsubscribe": threads.unsubscribe,
            "thread/inject_items": threads.inject,
            "thread/goal/get": goals.get,
            "thread/goal/set": goals.set,
            "thread/goal/clear": goals.clear,
            "thread/compact/start": lambda request: turns.compact(request, threads.loaded(request)),
            "turn/start": lambda request: turns.start(request, threads.loaded(request)),
            "turn/interrupt": lambda request: turns.interrupt(request, threads.loaded(request)),
            "turn/steer": lambda request: turns.steer(request, threads.loaded(request)),
        }

    def handle(self, message: Json) -> None:
        method = message["method"]
        if "id" not in message or _IGNORED.get(method) in self._faults:
            return
        try:
            if method not in self._methods:
                served = ", ".join(f"`{name}`" for name in sorted(self._methods))
                unknown = f"Invalid request: unknown variant `{method}`"
                raise Refusal(f"{unknown}, expected one of those that the fake serves: {served}")
            if self._capabilities is None and method != "initialize":
                raise Refusal("Not initialized")
            if message.get("params") is None:
                message = {**message, "params": {}}
            check_params(method, message["params"])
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

    def _list_hooks(self, request: Json) -> None:
        is_of_thread = "threadId" in request["params"]
        config = self._threads.loaded(request).options.get("config", {}) if is_of_thread else {}
        self._reply_by_folder(request, hooks=list_hooks(self._overrides | config), warnings=[])

    def _reply_by_folder(self, request: Json, **found: object) -> None:
        folders = request["params"].get("cwds") or [os.getcwd()]
        data = [{"cwd": cwd, "errors": [], **found} for cwd in folders]
        self._wire.reply(request, {"data": data})

    def _start(self, request: Json) -> None:
        if "overloaded" in self._faults:
            self._faults.remove("overloaded")
            raise Refusal("Server overloaded; retry later.", -32001)
        is_experimental = (self._capabilities or {}).get("experimentalApi")
        if request["params"].get("dynamicTools") and not is_experimental:
            raise Refusal("thread/start.dynamicTools requires experimentalApi capability")
        self._threads.start(request)
