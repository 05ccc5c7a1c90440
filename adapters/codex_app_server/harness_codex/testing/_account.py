"""The fake's methods for the account. It accepts any credential, and keeps none."""

import threading
import uuid

from harness_codex.testing._control import Settings
from harness_codex.testing._steps import Json
from harness_codex.testing._store import Store
from harness_codex.testing._wire import Refusal, Wire

_CHATGPT = {"type": "chatgpt", "email": "user@example.com", "planType": "plus"}
_AT_ONCE = {
    "apiKey": ("apiKey", "apikey"),
    "chatgptAuthTokens": ("accessToken", "chatgptAuthTokens"),
}
"""The logins that need no person: the field that each requires, and its `authMode`."""
_WITH_A_PERSON = {
    "chatgpt": {"authUrl": "https://login.invalid/authorize"},
    "chatgptDeviceCode": {
        "verificationUrl": "https://login.invalid/device",
        "userCode": "FAKE-CODE",
    },
}


class Account:
    """Who is logged in. A ChatGPT login succeeds by itself after a while, unless cancelled."""

    def __init__(self, wire: Wire, settings: Settings, store: Store, overrides: Json) -> None:
        self._wire, self._store, self._seconds = wire, store, settings.login_seconds
        self._is_stock = overrides.get("model_provider", "openai") == "openai"
        self._is_saved = overrides.get("cli_auth_credentials_store") != "ephemeral"
        self._account = store.read_login().get("account", _CHATGPT if settings.logged_in else None)
        self._pending: str | None = None
        self._lock = threading.Lock()

    def read(self, request: Json) -> None:
        account = self._account if self._is_stock else None
        self._wire.reply(request, {"account": account, "requiresOpenaiAuth": self._is_stock})

    def read_limits(self, request: Json) -> None:
        if self._account != _CHATGPT:
            raise Refusal("codex account authentication required to read rate limits")
        self._wire.reply(request, {"rateLimits": {"planType": _CHATGPT["planType"]}})

    def log_in(self, request: Json) -> None:
        kind = request["params"]["type"]
        if kind in _WITH_A_PERSON:
            self._begin(request, kind)
            return
        if kind not in _AT_ONCE:
            raise Refusal(f"the fake app-server has no login of the type `{kind}`")
        field, mode = _AT_ONCE[kind]
        if field not in request["params"]:
            raise KeyError(field)
        with self._lock:
            self._abandon()
            self._set({"type": kind} if kind == "apiKey" else _CHATGPT)
            self._wire.reply(request, {"type": kind})
            self._announce_success(None, mode)

    def cancel(self, request: Json) -> None:
        with self._lock:
            is_pending = request["params"]["loginId"] == self._pending
            self._wire.reply(request, {"status": "canceled" if is_pending else "notFound"})
            if is_pending:
                self._abandon()

    def log_out(self, request: Json) -> None:
        with self._lock:
            self._abandon()
            self._set(None)
            self._wire.reply(request, {})
            self._wire.notify("account/updated", {"authMode": None, "planType": None})

    def _begin(self, request: Json, kind: str) -> None:
        with self._lock:
            self._abandon()
            self._pending = login_id = str(uuid.uuid4())
            self._wire.reply(request, {"type": kind, "loginId": login_id, **_WITH_A_PERSON[kind]})
        timer = threading.Timer(self._seconds, self._finish, (login_id,))
        timer.daemon = True
        timer.start()

    def _finish(self, login_id: str) -> None:
        with self._lock:
            if self._pending == login_id:
                self._pending = None
                self._set(_CHATGPT)
                self._announce_success(login_id, "chatgpt")

    def _abandon(self) -> None:
        if self._pending:
            error = "Login server error: Login was not completed"
            outcome = {"loginId": self._pending, "success": False, "error": error}
            self._wire.notify("account/login/completed", outcome)
            self._pending = None

    def _set(self, account: Json | None) -> None:
        self._account = account
        if self._is_saved:
            self._store.save_login({"account": account})

    def _announce_success(self, login_id: str | None, mode: str) -> None:
        outcome = {"loginId": login_id, "success": True, "error": None}
        self._wire.notify("account/login/completed", outcome)
        plan = None if mode == "apikey" else _CHATGPT["planType"]
        self._wire.notify("account/updated", {"authMode": mode, "planType": plan})
