"""The base class of a turn's progress display on stderr."""

from harness_host.cli._changes import print_changes
from harness_host.cli._print import dollars, print_note, print_warning
from harness_protocol import TurnResult, events


class Progress:
    """The progress display for when stderr is not a terminal: it prints warnings as they come.

    With `sums_up`, it also prints what a turn changed and cost, which JSON output has already. Its
    subclass `Screen` draws the whole turn. One instance serves one turn after another.
    """

    answered = False
    """Whether the last turn's answer has already reached stdout."""

    def __init__(self, *, sums_up: bool = True) -> None:
        self._sums_up = sums_up

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            self.warn(event.message)

    def warn(self, message: str) -> None:
        print_warning(message)

    async def animate(self) -> None:
        """Redraw the animated part of the display, if there is one, until cancelled."""

    def waiting(self, label: str | None) -> None:
        """Show what the turn waits for, or with None that it works. This ends a `pause`."""

    def interrupting(self) -> None:
        """Show that Ctrl-C was received and the turn is stopping."""

    def pause(self) -> None:
        """Finish the current line and stop drawing until the next event, so others can print."""

    def make_room(self) -> None:
        """Like `pause`, but leave a blank line before a prompt."""

    def sum_up(self, result: TurnResult, *, timed: bool) -> None:
        """Print the turn's summary, after its answer. `timed` adds how long it was shown."""
        if self._sums_up:
            print_changes(result.diff, err=True)
            if result.usage.cost_usd is not None:
                print_note(f"Cost: {dollars(result.usage.cost_usd)}")
