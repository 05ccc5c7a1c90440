"""What stderr says of a turn when nobody is watching: only what went wrong."""

from harness_host.cli._print import print_warning
from harness_protocol import TurnResult, events


class Progress:
    """Shows one turn after another. `Screen` is the form for people."""

    answered = False
    """Whether the last turn's answer has already reached stdout."""

    def show(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            self.warn(event.message)

    def warn(self, message: str) -> None:
        print_warning(message)

    async def animate(self) -> None:
        """Keep whatever moves moving, until cancelled."""

    def interrupting(self) -> None:
        """Show that Ctrl-C was heard."""

    def pause(self) -> None:
        """Leave the terminal to others, at the start of a line, until the next event."""

    def make_room(self) -> None:
        """`pause`, with a gap for a prompt."""

    def sum_up(self, result: TurnResult) -> None:
        """Close the turn, after its answer."""
