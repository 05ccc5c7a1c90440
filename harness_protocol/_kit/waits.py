"""What an attempt is waiting for, as the host and the caps inside a harness tell each other."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_current: "ContextVar[Waits | None]" = ContextVar("waits", default=None)


class Waits:
    """The waits of one attempt. The host makes it, and a cap finds it with `Waits.current()`.

    An attempt *steps aside* while it waits for a person, or for a turn that one of its tools
    started. It then counts against no cap, since it could otherwise keep every other session
    waiting for hours. `Pool` follows these rules, so a harness that uses one needs nothing more.

    `warn` gives the attempt's turn a notice. The host sets `is_stopping` as it cancels the
    attempt. `was_stopped_early` then says that this came before the prompt, so a replay is safe.
    `is_over` says that the attempt has ended. While `give_way` is set, a cap that needs the
    attempt's child may call it, and the host then parks the turn.
    """

    def __init__(self, warn: Callable[[str], None] = lambda message: None) -> None:
        self.warn = warn
        self.is_stopping = self.was_stopped_early = self.is_over = False
        self.give_way: Callable[[], None] | None = None
        self._reasons_to_step_aside = 0
        self._watchers: list[Callable[[int], None]] = []

    @property
    def is_aside(self) -> bool:
        return self._reasons_to_step_aside > 0

    @staticmethod
    def current() -> "Waits":
        """The waits of the attempt that this task works for. Outside one, nobody hears them."""
        return _current.get() or Waits()

    @contextmanager
    def as_current(self) -> Iterator[None]:
        """Make these the current waits. The attempt whose tool started this one steps aside."""
        with Waits.current().stepping_aside():
            token = _current.set(self)
            try:
                yield
            finally:
                self.is_over = True
                _current.reset(token)

    @contextmanager
    def stepping_aside(self) -> Iterator[None]:
        self._reasons_to_step_aside += 1
        if self._reasons_to_step_aside == 1:
            self._tell_watchers(1)
        try:
            yield
        finally:
            self._reasons_to_step_aside -= 1
            if not self._reasons_to_step_aside:
                self._tell_watchers(-1)

    @contextmanager
    def offering(self, give_way: Callable[[], None]) -> Iterator[None]:
        """Set `give_way` until the block ends. The watchers hear of that as a change of 0."""
        self.give_way = give_way
        self._tell_watchers(0)
        try:
            yield
        finally:
            if self.give_way is give_way:
                self.give_way = None

    @contextmanager
    def watching(self, on_change: Callable[[int], None]) -> Iterator[None]:
        """Call `on_change` with 1 when the attempt steps aside, and with -1 when it is back.

        The calls add up to zero by the end of the block.
        """
        self._watchers.append(on_change)
        if self._reasons_to_step_aside:
            on_change(1)
        try:
            yield
        finally:
            self._watchers.remove(on_change)
            if self._reasons_to_step_aside:
                on_change(-1)

    @contextmanager
    def before_prompt(self) -> Iterator[None]:
        """A block that comes before the prompt is sent, such as the wait for a child."""
        try:
            yield
        except BaseException as error:
            self.was_stopped_early |= self.is_stopping and not isinstance(error, Exception)
            raise

    def _tell_watchers(self, change: int) -> None:
        for on_change in self._watchers:
            on_change(change)
