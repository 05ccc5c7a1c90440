"""The blocking host, session and turn. Each passes its calls on to the async one."""

import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, Unpack, cast

from harness_host._api.host import Host as AsyncHost
from harness_host._api.parts import StrPath
from harness_host._api.session import Session as AsyncSession
from harness_host._api.turn import Turn as AsyncTurn
from harness_host._spec import Options, TurnOptions, narrow
from harness_host.blocking import _forks
from harness_host.blocking._batches import Batches
from harness_host.blocking._portal import Portal
from harness_host.config import Config
from harness_host.selection._selector import Selection
from harness_host.tools.define._threads import run_in_daemon
from harness_protocol import Plugin, TurnResult
from harness_protocol.events import AnyEvent

P = ParamSpec("P")
T = TypeVar("T")
Keywords = TypeVar("Keywords", bound=Mapping[str, Any])

_HANDLERS = ("approve", "ask", "credentials")


class _Handle(Protocol):
    def _target(self) -> tuple[Portal, object]:
        """The async object that this one stands for, and the portal to it."""


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[_Handle, P], T]:
    """The blocking form of an async method, with the same signature and docstring."""

    @wraps(method)
    def call(self: _Handle, /, *args: P.args, **keywords: P.kwargs) -> T:
        portal, target = self._target()
        bound = getattr(target, method.__name__)  # A subclass may override it.
        result = portal.call(partial(bound, *args, **_off_the_loop(keywords)))
        return cast(T, Turn(portal, result) if isinstance(result, AsyncTurn) else result)

    return call


def _giving_turn(
    method: Callable[Concatenate[Any, P], Awaitable[AsyncTurn]],
) -> Callable[Concatenate[_Handle, P], "Turn"]:
    """The same as `_blocking`, but tells a type checker that the turn is a blocking one."""
    return cast(Any, _blocking(method))  # type: ignore[no-any-return]


class Turn:
    """A handle on one turn, as `harness_host.Turn` is. One from `stream` iterates over its events.

    Ctrl-C in `wait` or `events` leaves the turn running.
    """

    def __init__(self, portal: Portal, turn: AsyncTurn) -> None:
        self.id, self._portal, self._turn = turn.id, portal, turn
        self._stream = Batches(portal, turn)

    @property
    def result(self) -> TurnResult:
        """How the turn ended. Raises `RuntimeError` until this handle has seen that."""
        try:
            return self._turn.result
        except RuntimeError:
            raise RuntimeError("the turn has not ended; call turn.wait() first") from None

    wait = _blocking(AsyncTurn.wait)
    state = _blocking(AsyncTurn.state)
    status = _blocking(AsyncTurn.status)
    interrupt = _blocking(AsyncTurn.interrupt)
    steer = _blocking(AsyncTurn.steer)

    def events(self, after: int = 0) -> Iterator[tuple[int, AnyEvent]]:
        """The turn's events past the sequence number `after`, each with its own, up to the end."""
        return Batches(self._portal, self._turn.events(after))

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> AnyEvent:
        return next(self._stream)

    def _target(self) -> tuple[Portal, AsyncTurn]:
        return self._portal, self._turn


class Session:
    """A handle on one stored conversation, as `harness_host.Session` is. A fork can use it too."""

    def __init__(self, host: "Host", key: str, options: Options) -> None:
        self.key, self._host = key, host
        self._options = _off_the_loop(cast(Options, narrow({}, options)))
        self._bound = self._bind(host._portal)

    run = _blocking(AsyncSession.run)
    start = _giving_turn(AsyncSession.start)
    submit = _giving_turn(AsyncSession.submit)
    interrupt = _blocking(AsyncSession.interrupt)
    set_model = _blocking(AsyncSession.set_model)
    status = _blocking(AsyncSession.status)
    transcript = _blocking(AsyncSession.transcript)
    usage = _blocking(AsyncSession.usage)
    rewind = _blocking(AsyncSession.rewind)
    reset = _blocking(AsyncSession.reset)
    delete = _blocking(AsyncSession.delete)

    def stream(self, prompt: str, **options: Unpack[TurnOptions]) -> AbstractContextManager[Turn]:
        """Run a turn and iterate over its events. Leaving the block early interrupts it."""
        portal, session = self._target()
        return _streaming(portal, session.stream(prompt, **_off_the_loop(options)))

    def compact(self, on_event: Callable[[AnyEvent], object] | None = None) -> TurnResult:
        """Have the runtime shorten its history. The transcript keeps everything."""
        portal, session = self._target()
        return portal.call(partial(session.compact, _in_thread(on_event)))

    def fork(self, key: str, at: str | None = None) -> "Session":
        """Copy the conversation, up to and including the turn `at`, to a new session."""
        portal, session = self._target()
        forked = portal.call(partial(session.fork, key, at))
        handle = Session(self._host, key, self._options)
        handle._bound = portal, forked
        return handle

    def _target(self) -> tuple[Portal, AsyncSession]:
        if self._bound[0] is not (portal := self._host._target()[0]):
            self._bound = self._bind(portal)
        return self._bound

    def _bind(self, portal: Portal) -> tuple[Portal, AsyncSession]:
        return portal, portal.host.session(self.key, **self._options)


class Host:
    """`harness_host.Host` for code that is not async. Any thread may use it.

    It opens when it is first used, and closes on `close`, on leaving `with`, or as the interpreter
    exits. A forked child that uses it gets a host of its own, made from the same arguments.

    Ctrl-C does to a call what cancelling does to the async one, and raises `KeyboardInterrupt`. A
    handler that is not async runs on a thread of its own, and may call this host.
    """

    def __init__(
        self,
        config: StrPath | Mapping[str, Any] | None = None,
        *,
        state_dir: StrPath | None = None,
        plugins: Sequence[Plugin] = (),
        record: StrPath | None = None,
        **options: Unpack[Options],
    ) -> None:
        options = _off_the_loop(cast(Options, narrow({}, options)))
        self._make = partial(AsyncHost, plugins=tuple(plugins), record=record, **options)
        self._portal = Portal(host := self._make(config, state_dir=state_dir))
        self.config: Config = host.config
        self.state_dir = host.state_dir
        # A daemon often changes its directory before it forks.
        self._source = config if host.config.path is None else host.config.path.absolute()
        self._is_closed = False

    def __enter__(self) -> Self:
        if self._is_closed:
            raise RuntimeError("a Host can be opened only once; make a new one")
        self._target()[0].open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, drain: float | timedelta = 0) -> None:
        """Take no new turn, give the running ones `drain` seconds, and then stop everything.

        It can be repeated, and a signal handler may call it. Ctrl-C cuts the drain short. A call
        from a tool or a handler returns at once, and one in a fork leaves the parent's host alone.
        """
        if not self._portal.is_inherited:
            self._portal.close(drain)
        self._is_closed = True

    aclose = close

    run = _blocking(AsyncHost.run)
    turn = _giving_turn(AsyncHost.turn)
    work = _blocking(AsyncHost.work)
    requests = _blocking(AsyncHost.requests)
    answer = _blocking(AsyncHost.answer)
    search = _blocking(AsyncHost.search)
    sessions = _blocking(AsyncHost.sessions)
    usage = _blocking(AsyncHost.usage)
    prune = _blocking(AsyncHost.prune)
    models = _blocking(AsyncHost.models)
    harnesses = _blocking(AsyncHost.harnesses)

    def stream(self, prompt: str, **options: Unpack[TurnOptions]) -> AbstractContextManager[Turn]:
        """Run a one-off turn and iterate over its events. Leaving early interrupts it."""
        portal, host = self._target()
        return _streaming(portal, host.stream(prompt, **_off_the_loop(options)))

    def session(self, key: str, **options: Unpack[Options]) -> Session:
        """The conversation with this key. It is stored from its first turn on."""
        return Session(self, key, options)

    def select(self, model: str | None = None, **options: Any) -> Selection:
        """What a turn with these options, such as `agent`, would run on. Starts no process."""
        return self._portal.host.select(model, **options)

    def _target(self) -> tuple[Portal, AsyncHost]:
        if self._portal.is_inherited:
            with _forks.holding_back():
                if self._is_closed:
                    raise RuntimeError("the Host is closed")
                if self._portal.is_inherited:
                    _forks.never_collect(self._portal)
                    self._portal = Portal(self._make(self._source, state_dir=self.state_dir))
        return self._portal, self._portal.host


@contextmanager
def _streaming(portal: Portal, stream: AbstractAsyncContextManager[AsyncTurn]) -> Iterator[Turn]:
    with portal.enter(stream) as turn:
        yield Turn(portal, turn)


def _off_the_loop(keywords: Keywords) -> Keywords:
    handlers = {name: _in_thread(keywords[name]) for name in _HANDLERS if name in keywords}
    return cast(Keywords, {**keywords, **handlers})


def _in_thread(handler: Any) -> Any:
    """A handler that runs on a daemon thread, which nothing waits for once it is cancelled."""
    if not callable(handler) or inspect.iscoroutinefunction(handler):
        return handler

    async def call(argument: object) -> object:
        reply = await run_in_daemon(partial(handler, argument))
        return await reply if inspect.isawaitable(reply) else reply

    return call
