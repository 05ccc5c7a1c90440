"""Codex's threads, which outlast its process in one file each."""

import fcntl
import json
import os
import re
import time
import uuid
from io import FileIO

from harness_codex.testing._control import NEWEST, Director, TurnRequest
from harness_codex.testing._steps import Json
from harness_codex.testing._wire import Refusal

_SANDBOXES = {
    "read-only": "readOnly",
    "workspace-write": "workspaceWrite",
    "danger-full-access": "dangerFullAccess",
}
_DEFAULTS: Json = {"model": "gpt-5.5", "approvalPolicy": "on-request", "sandbox": "readOnly"}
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
    """A Codex conversation thread that this process has loaded.

    Whatever must survive the process goes through `record`, which appends it to the thread's file.
    `old` says that the fake acts as a release before 0.167.
    """

    def __init__(self, director: Director, overrides: Json, thread_id: str | None = None) -> None:
        self.director, self.overrides = director, overrides
        self.id = thread_id or str(uuid.uuid4())
        self.old = is_before(director.settings.version, 167)
        self.status: Json = {"type": "idle"}
        self.subscribed = True
        self.options: Json = {**_DEFAULTS, "cwd": os.getcwd()}
        self.messages: list[tuple[str, str]] = []
        self.turns: dict[str, Json] = {}
        self.total = self.last = dict.fromkeys(_COUNTS, 0)
        self.instructions = ""
        self._version = director.settings.version or NEWEST
        self._path = director.threads and director.threads / f"{self.id}.jsonl"
        self._file: FileIO | None = None

    def start(self, params: Json) -> None:
        self.configure(params)
        self.options["dynamicTools"] = params.get("dynamicTools") or []
        self.options["ephemeral"] = bool(params.get("ephemeral"))
        self.instructions = params.get("developerInstructions") or ""

    @property
    def is_stored(self) -> bool:
        return self._path.exists() if self._path else bool(self.turns or self.messages)

    def load(self) -> None:
        for line in self._path.read_bytes().splitlines() if self._path else ():
            self._apply(json.loads(line))
        for turn in self.turns.values():
            if turn["status"] == "inProgress":
                turn["status"] = "interrupted"

    def fork(self, parent: "Thread", params: Json) -> None:
        """Take a copy of the parent's turns. An older release ignores `lastTurnId`."""
        lines = parent._path.read_bytes().splitlines() if parent._path else []
        entries = [json.loads(line) for line in lines]
        if (last := params.get("lastTurnId")) and not self.old:
            ends = [n for n, entry in enumerate(entries) if entry.get("turn", {}).get("id") == last]
            if not ends:
                raise Refusal(f"turn not found: {last}")
            del entries[ends[-1] + 1 :]
        for entry in entries:
            if "options" in entry:  # The first record stores these.
                self._apply(entry)
            else:
                self.record(**entry)
        self.configure(params)

    def resume(self, params: Json) -> None:
        self.load()
        self._open()
        if self.old:
            self.options |= _DEFAULTS
        # As in Codex, the developer instructions of a resume reach the model only at the next
        # compaction, and the earlier ones are dropped unless the resume sends them again.
        self.options["developerInstructions"] = ""
        self.configure(params)

    def configure(self, params: Json) -> None:
        kept = (
            "model",
            "modelProvider",
            "cwd",
            "approvalPolicy",
            "developerInstructions",
            "config",
        )
        self.options |= {key: params[key] for key in kept if params.get(key) is not None}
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

    def unload(self) -> None:
        if self._file:
            self._file.close()

    def record(self, **entry: object) -> None:
        """Apply an entry and store it. A thread has no file until its first one."""
        self._apply(entry)
        if self.options["ephemeral"] or not self._path:
            return
        if self._file is None:
            self._open()
            self.record(options=self.options, instructions=self.instructions)
        if self._file and not self._file.closed:
            self._file.write(json.dumps(entry).encode() + b"\n")

    def compact(self) -> None:
        self.record(instructions=self.options.get("developerInstructions", ""))

    def _open(self) -> None:
        assert self._path
        file = FileIO(self._path, "a")
        try:
            if not self.old:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            raise held(self.id) from None
        self._file = file

    def _apply(self, entry: Json) -> None:
        self.options = entry.get("options", self.options)
        self.instructions = entry.get("instructions", self.instructions)
        self.total, self.last = entry.get("total", self.total), entry.get("last", self.last)
        if message := entry.get("message"):
            self.messages.append(message)
        if turn := entry.get("turn"):
            self.turns[turn["id"]] = turn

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
        now = int(time.time())
        return {
            "id": self.id,
            "preview": next((text for role, text in self.messages if role == "user"), ""),
            "ephemeral": self.options["ephemeral"],
            "modelProvider": self.options.get("modelProvider", "openai"),
            "createdAt": now,
            "updatedAt": now,
            "status": self.status,
            "path": str(self._path) if self._path and not self.options["ephemeral"] else None,
            "cwd": self.options["cwd"],
            "cliVersion": self._version,
            "source": "vscode",
            "turns": list(self.turns.values()) if with_turns else [],
            **({} if self.old else {"sessionId": self.id, "projectId": None}),
        }

    def describe_opened(self, *, with_turns: bool = False) -> Json:
        thread = self.describe(with_turns=with_turns)
        return {
            "thread": thread,
            **{key: self.options[key] for key in ("model", "cwd", "approvalPolicy")},
            "modelProvider": thread["modelProvider"],
            "approvalsReviewer": "user",
            "sandbox": {"type": self.options["sandbox"]},
        }


def held(thread_id: str) -> Refusal:
    return Refusal(f"thread {thread_id} already has an active writer")


def gone(thread_id: str) -> Refusal:
    return Refusal(f"no rollout found for thread id {thread_id}")
