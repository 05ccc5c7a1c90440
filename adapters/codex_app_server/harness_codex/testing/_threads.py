"""One of Codex's threads: its settings, its history, and how Codex describes it."""

import os
import re
import threading
import time
import uuid

from harness_codex.testing._control import NEWEST, Director, TurnRequest
from harness_codex.testing._steps import Json
from harness_codex.testing._store import Store
from harness_codex.testing._wire import Refusal

SOURCE = "vscode"  # What Codex calls every client of its app-server.
_NOT_LOADED = {"type": "notLoaded"}
_SANDBOXES = {
    "read-only": "readOnly",
    "workspace-write": "workspaceWrite",
    "danger-full-access": "dangerFullAccess",
}
_DEFAULTS: Json = {"model": "gpt-5.5", "approvalPolicy": "on-request", "sandbox": "readOnly"}
_KEPT = (
    *("model", "modelProvider", "cwd", "approvalPolicy", "approvalsReviewer"),
    *("developerInstructions", "config"),
)
_HISTORY = {"message", "turn", "total", "last", "instructions"}
_COUNTS = (
    "totalTokens",
    "inputTokens",
    "cachedInputTokens",
    "outputTokens",
    "reasoningOutputTokens",
)


def is_before(version: str | None, minor: int) -> bool:
    """Whether `version` is a release before 0.MINOR. Any other text counts as the newest."""
    found = re.match(r"0\.(\d+)", version or NEWEST)
    return found is not None and int(found[1]) < minor


def text_of(parts: list[Json]) -> str:
    return "\n".join(part["text"] for part in parts if "text" in part)


class Thread:
    """A Codex conversation thread, which this process has either loaded or only read.

    Whatever must survive the process goes through `record`, which appends it to the store.
    `old` says that the fake acts as a release before 0.167. `preview` is None until the thread has
    a prompt, and Codex does not list it until then.
    """

    def __init__(
        self, director: Director, store: Store, overrides: Json, thread_id: str | None = None
    ) -> None:
        self.director, self.store, self.overrides = director, store, overrides
        self.id = thread_id or str(uuid.uuid4())
        self.old = is_before(director.settings.version, 167)
        self.status: Json = {"type": "idle"}
        self.subscribed = True
        provider = overrides.get("model_provider", "openai")
        self.options: Json = {**self._defaults(), "modelProvider": provider, "cwd": os.getcwd()}
        self.messages: list[tuple[str, str]] = []
        self.turns: dict[str, Json] = {}
        self.total = self.last = dict.fromkeys(_COUNTS, 0)
        self.instructions = ""
        self.name: str | None = None
        self.preview: str | None = None
        self.forked_from: str | None = None
        self.goal: Json | None = None
        self.archived = False
        self.times = dict.fromkeys(("created_at", "updated_at", "recency_at"), time.time_ns())
        self.lock = threading.RLock()
        self._version = director.settings.version or NEWEST
        self._is_stored = self._is_closed = False

    def _defaults(self) -> Json:
        configured = {
            "model": self.overrides.get("model"),
            "approvalPolicy": self.overrides.get("approval_policy"),
            "sandbox": _SANDBOXES.get(str(self.overrides.get("sandbox_mode"))),
        }
        return {key: configured[key] or default for key, default in _DEFAULTS.items()}

    @property
    def is_loaded(self) -> bool:
        return not self._is_closed and self.status != _NOT_LOADED

    def start(self, params: Json) -> None:
        self.configure(params)
        self.options["dynamicTools"] = params.get("dynamicTools") or []
        self.options["ephemeral"] = bool(params.get("ephemeral"))
        self.instructions = params.get("developerInstructions") or ""

    def load(self) -> bool:
        """Read the thread from the store, and return whether the store had anything of it."""
        for entry in (entries := self.store.read(self.id)):
            self._apply(entry)
        for turn in self.turns.values():
            if turn["status"] == "inProgress":
                turn["status"] = "interrupted"
        self.status, self._is_stored = _NOT_LOADED, True
        return bool(entries)

    def fork(self, parent: "Thread", params: Json) -> None:
        """Take a copy of the parent's turns. An older release ignores where to stop."""
        first, *entries = self.store.read(parent.id)
        last, before = params.get("lastTurnId"), params.get("beforeTurnId")
        if (wanted := last or before) and not self.old:
            found = [
                n for n, each in enumerate(entries) if each.get("turn", {}).get("id") == wanted
            ]
            if not found:
                raise Refusal(f"turn not found: {wanted}")
            del entries[found[-1] + 1 if last else found[0] :]
        self.options |= {**first["options"], "ephemeral": bool(params.get("ephemeral"))}
        self.instructions = first["instructions"]
        self.configure(params)
        for entry in entries:
            if history := {key: entry[key] for key in _HISTORY & entry.keys()}:
                self.record(**history)
        for turn in list(self.turns.values()):
            if turn["status"] == "inProgress":
                self.record(turn={**turn, "status": "interrupted"})
        self.record(forkedFrom=parent.id, name=parent.name)

    def resume(self, params: Json) -> None:
        self.hold()
        self.status = {"type": "idle"}
        if self.old:
            self.options |= self._defaults()
        # As in Codex, the developer instructions of a resume reach the model only at the next
        # compaction, and the earlier ones are dropped unless the resume sends them again.
        self.options["developerInstructions"] = ""
        self.configure(params)

    def configure(self, params: Json) -> None:
        self.options |= {key: params[key] for key in _KEPT if params.get(key) is not None}
        self.options["cwd"] = os.path.abspath(self.options["cwd"])
        if sandbox := params.get("sandbox"):
            self.options["sandbox"] = _SANDBOXES[sandbox]
        if policy := params.get("sandboxPolicy"):
            self.options["sandbox"] = policy["type"]
        if profile := params.get("permissions"):
            self.options["sandbox"] = _SANDBOXES.get(
                profile.removeprefix("harness-host-"), "workspaceWrite"
            )
        if mode := params.get("collaborationMode"):
            self.options["modeInstructions"] = mode["settings"].get("developer_instructions")

    def hold(self) -> None:
        """Become the thread's writer. An older release lets a thread have several."""
        self.store.hold(self.id, alone=not self.old)

    def unload(self) -> None:
        with self.lock:
            self._is_closed = True
            self.store.release(self.id)

    def record(self, **entry: object) -> None:
        """Apply an entry and store it. A thread is not in the store until its first one."""
        with self.lock:
            entry["at"] = time.time_ns()
            self._apply(entry)
            if self.options["ephemeral"] or self._is_closed:
                return
            if not self._is_stored:
                self.hold()
                self._is_stored = True
                first = {"options": self.options, "instructions": self.instructions}
                self.store.append(self.id, {**first, "at": self.times["created_at"]})
            self.store.append(self.id, entry)

    def compact(self) -> None:
        self.record(instructions=self.options.get("developerInstructions", ""))

    def _apply(self, entry: Json) -> None:
        if "options" in entry:
            self.options = {"modelProvider": "openai", **entry["options"]}
            self.times = dict.fromkeys(self.times, int(entry["at"]))
        self.instructions = entry.get("instructions", self.instructions)
        self.total, self.last = entry.get("total", self.total), entry.get("last", self.last)
        self.name, self.goal = entry.get("name", self.name), entry.get("goal", self.goal)
        self.archived = entry.get("archived", self.archived)
        if "forkedFrom" in entry:
            self.forked_from = entry["forkedFrom"]
            if self._version.startswith("0.167.") and not self.options["ephemeral"]:
                self.preview = None  # That release lists a fork only once it has its own prompt.
        if message := entry.get("message"):
            self.messages.append(message)
            if message[0] == "user" and self.preview is None:
                self.preview = message[1]
        if self.goal and self.preview is None:
            self.preview = self.goal["objective"]
        if turn := entry.get("turn"):
            if turn["id"] not in self.turns:
                self.times["recency_at"] = entry["at"]
            self.turns[turn["id"]] = turn
        if "name" not in entry and not entry.get("archived"):
            self.times["updated_at"] = entry["at"]

    @property
    def tools(self) -> dict[str, str | None]:
        """The namespace of each dynamic tool."""
        return {
            tool["name"]: entry["name"] if "tools" in entry else entry.get("namespace")
            for entry in self.options["dynamicTools"]
            for tool in entry.get("tools", [entry])
        }

    def as_request(self, prompt: str) -> TurnRequest:
        notes = [text for role, text in self.messages if role == "developer"]
        told = filter(None, [self.instructions, *notes, self.options.get("modeInstructions")])
        texts = [text for role, text in self.messages if role != "developer"]
        model, tools = self.options["model"], list(self.tools)
        texts += [prompt] if prompt else []
        return TurnRequest(self.id, model, prompt, texts, "\n\n".join(told), tools)

    def describe(self, *, with_turns: bool = False) -> Json:
        created, updated, recency = (at // 10**9 for at in self.times.values())
        newer = {"sessionId": self.id, "projectId": None, "recencyAt": recency}
        return {
            "id": self.id,
            "name": self.name,
            "preview": self.preview or "",
            "forkedFromId": self.forked_from,
            "ephemeral": self.options["ephemeral"],
            "modelProvider": self.options["modelProvider"],
            "createdAt": created,
            "updatedAt": updated,
            "status": self.status,
            "path": None if self.options["ephemeral"] else str(self.store.path(self.id)),
            "cwd": self.options["cwd"],
            "cliVersion": self._version,
            "source": SOURCE,
            "turns": list(self.turns.values()) if with_turns else [],
            **({} if self.old else {**newer, "model": self.options["model"]}),
        }

    def describe_opened(self, *, with_turns: bool = False) -> Json:
        thread = self.describe(with_turns=with_turns)
        return {
            "thread": thread,
            **{key: self.options[key] for key in ("model", "cwd", "approvalPolicy")},
            "modelProvider": thread["modelProvider"],
            "approvalsReviewer": self.options.get("approvalsReviewer", "user"),
            "sandbox": {"type": self.options["sandbox"]},
        }
