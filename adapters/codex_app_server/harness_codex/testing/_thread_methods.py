"""The fake's methods that open, read, list, name and put away threads."""

from collections.abc import Callable

from harness_codex.testing._control import Director
from harness_codex.testing._listing import list_items, list_threads, list_turns
from harness_codex.testing._steps import Json
from harness_codex.testing._store import Store, gone, held
from harness_codex.testing._threads import Thread, text_of
from harness_codex.testing._turn import token_usage
from harness_codex.testing._wire import Refusal, Wire


class Threads:
    """Handles the requests about threads, and keeps those that this process has loaded.

    `stop_turn` ends the turn that is running in a thread, if there is one.
    """

    def __init__(
        self,
        wire: Wire,
        director: Director,
        store: Store,
        overrides: Json,
        stop_turn: Callable[[Thread], None],
    ) -> None:
        self._wire, self._director, self._store = wire, director, store
        self._overrides, self._stop_turn = overrides, stop_turn
        self._loaded: dict[str, Thread] = {}

    def loaded(self, request: Json) -> Thread:
        thread_id = request["params"]["threadId"]
        if thread_id not in self._loaded:
            raise Refusal(f"thread not found: {thread_id}")
        return self._loaded[thread_id]

    def find(self, thread_id: str) -> Thread | None:
        """The thread, whether it is loaded or only stored."""
        return self._loaded.get(thread_id) or self._from_store(thread_id)

    def start(self, request: Json) -> None:
        thread = self._new()
        thread.start(request["params"])
        self._announce(request, thread)

    def fork(self, request: Json) -> None:
        params, thread = request["params"], self._new()
        parent = self._to_go_on_from(params["threadId"])
        if params.get("ephemeral") and not (params.get("excludeTurns") or thread.old):
            raise Refusal("ephemeral paginated thread/fork requires `excludeTurns: true`")
        thread.fork(parent, params)
        self._announce(request, thread)

    def resume(self, request: Json) -> None:
        params, faults = request["params"], self._director.settings.faults
        if "thread-held" in faults:
            raise held(params["threadId"])
        if "thread-gone" in faults:
            raise gone(params["threadId"])
        thread = self._to_go_on_from(params["threadId"])
        if thread.id not in self._loaded:
            thread.resume(params)
        elif not thread.subscribed:
            thread.configure(params)
        self._loaded[thread.id], thread.subscribed = thread, True
        self._wire.reply(request, thread.describe_opened(with_turns=not params.get("excludeTurns")))
        if thread.total["totalTokens"]:
            ids = {"threadId": thread.id, "turnId": next(reversed(thread.turns))}
            usage = {**ids, "tokenUsage": token_usage(thread)}
            self._wire.notify("thread/tokenUsage/updated", usage)
        if thread.goal:
            goal = {"threadId": thread.id, "turnId": None, "goal": thread.goal}
            self._wire.notify("thread/goal/updated", goal)
        elif not thread.old:
            self._wire.notify("thread/goal/cleared", {"threadId": thread.id})

    def read(self, request: Json) -> None:
        with_turns = bool(request["params"].get("includeTurns"))
        thread = self._readable(request, history_for="includeTurns" if with_turns else None)
        self._wire.reply(request, {"thread": thread.describe(with_turns=with_turns)})

    def list(self, request: Json) -> None:
        threads = filter(None, map(self.find, self._store.ids()))
        provider = self._overrides.get("model_provider", "openai")
        self._wire.reply(request, list_threads(threads, request["params"], provider))

    def list_loaded(self, request: Json) -> None:
        self._wire.reply(request, {"data": list(self._loaded), "nextCursor": None})

    def list_turns(self, request: Json) -> None:
        thread = self._readable(request, history_for=request["method"])
        self._wire.reply(request, list_turns(thread, request["params"]))

    def list_items(self, request: Json) -> None:
        thread = self._readable(request, history_for=request["method"])
        self._wire.reply(request, list_items(thread, request["params"]))

    def inject(self, request: Json) -> None:
        thread = self.loaded(request)
        for item in request["params"]["items"]:
            if item["type"] == "message":
                thread.record(message=(item["role"], text_of(item["content"] or [])))
        self._wire.reply(request, {})

    def set_name(self, request: Json) -> None:
        thread_id, name = request["params"]["threadId"], request["params"]["name"].strip()
        if not name:
            raise Refusal("thread name must not be empty")
        thread = self.find(thread_id)
        if thread is None or thread.archived:
            raise gone(thread_id)
        if thread.options["ephemeral"]:
            raise Refusal(f"ephemeral thread does not support metadata updates: {thread_id}")
        thread.record(name=name)
        self._wire.reply(request, {})
        self._wire.notify("thread/name/updated", {"threadId": thread_id, "threadName": name})

    def archive(self, request: Json) -> None:
        thread = self.find(thread_id := request["params"]["threadId"])
        if thread is None or thread.archived or thread.options["ephemeral"]:
            raise gone(thread_id)
        self._put_away(thread, lambda: thread.record(archived=True))
        self._wire.reply(request, {})
        self._wire.notify("thread/archived", {"threadId": thread_id})

    def unarchive(self, request: Json) -> None:
        thread = self.find(thread_id := request["params"]["threadId"])
        if thread is None or not thread.archived:
            raise Refusal(f"no archived rollout found for thread id {thread_id}")
        thread.record(archived=False)
        self._wire.reply(request, {"thread": thread.describe()})
        self._wire.notify("thread/unarchived", {"threadId": thread_id})

    def delete(self, request: Json) -> None:
        thread = self.find(thread_id := request["params"]["threadId"])
        if thread is None or thread.options["ephemeral"]:
            raise gone(thread_id)
        self._put_away(thread, lambda: self._store.delete(thread_id))
        self._wire.reply(request, {})
        self._wire.notify("thread/deleted", {"threadId": thread_id})

    def unsubscribe(self, request: Json) -> None:
        thread = self._loaded.get(request["params"]["threadId"])
        if thread is None:
            self._wire.reply(request, {"status": "notLoaded"})
            return
        status = "unsubscribed" if thread.subscribed else "notSubscribed"
        thread.subscribed = False
        config = self._overrides | thread.options.get("config", {})
        unloads = not thread.old and config.get("thread_unload_delay_secs") == 0
        if unloads:
            self._loaded.pop(thread.id).unload()
        self._wire.reply(request, {"status": status})
        if unloads:
            self._wire.notify("thread/closed", {"threadId": thread.id})

    def _new(self, thread_id: str | None = None) -> Thread:
        return Thread(self._director, self._store, self._overrides, thread_id)

    def _from_store(self, thread_id: str) -> Thread | None:
        thread = self._new(thread_id)
        return thread if self._store.has(thread_id) and thread.load() else None

    def _announce(self, request: Json, thread: Thread) -> None:
        self._loaded[thread.id] = thread
        with_turns = not request["params"].get("excludeTurns")
        self._wire.reply(request, thread.describe_opened(with_turns=with_turns))
        self._wire.notify("thread/started", {"thread": thread.describe()})

    def _to_go_on_from(self, thread_id: str) -> Thread:
        """The thread that is to be resumed or forked."""
        if not self._store.has(thread_id) or (thread := self.find(thread_id)) is None:
            raise gone(thread_id)
        if thread.archived:
            advice = f"Run `codex unarchive {thread_id}` to unarchive it first."
            raise Refusal(f"session {thread_id} is archived. {advice}")
        return thread

    def _readable(self, request: Json, *, history_for: str | None) -> Thread:
        thread = self.find(thread_id := request["params"]["threadId"])
        if thread is None:
            raise Refusal(f"thread not loaded: {thread_id}")
        if history_for and thread.options["ephemeral"]:
            raise Refusal(f"ephemeral threads do not support {history_for}")
        return thread

    def _put_away(self, thread: Thread, change: Callable[[], None]) -> None:
        """Make a change to the store that only the thread's writer may make, and unload it."""
        was_loaded = self._loaded.pop(thread.id, None)
        if not was_loaded:
            thread.hold()
        with thread.lock:
            change()
            thread.unload()
        if was_loaded:
            self._stop_turn(thread)
            changed = {"threadId": thread.id, "status": {"type": "notLoaded"}}
            self._wire.notify("thread/status/changed", changed)
