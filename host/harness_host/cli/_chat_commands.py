"""The slash commands of `chat` that read or change its session, and run no turn."""

import os
import re
import sys
from datetime import datetime

from anyio.from_thread import BlockingPortal

from harness_host import Host, Session, TranscriptEntry
from harness_host.cli._changes import print_patch
from harness_host.cli._print import paint, print_data, print_line, print_note
from harness_host.cli._status import print_status
from harness_host.cli._transcript import first_entries, print_turns, undone
from harness_host.cli._usage import print_usage
from harness_protocol.errors import InputError

# The arguments of each command, and what it does.
HELP = {
    "/new": ("", "Start another session. This one stays stored."),
    "/reset": ("", "Start this session afresh. Its old transcript stays searchable."),
    "/turns": ("", "List this session's turns, with their ids."),
    "/fork": ("[KEY [TURN]]", "Go on in a copy of this session, whole or up to that turn."),
    "/rewind": ("[TURN]", "Undo the last turn, or that one and all after it. Files stay changed."),
    "/diff": ("[TURN]", "Show what the last turn, or that one, changed in the workspace."),
    "/usage": ("", "Show this session's tokens and cost."),
    "/model": ("[REF]", "List the models, switch to one, or with `default` go back."),
    "/status": ("", "Show the model, runtime, execution and channel."),
    "/compact": ("", "Have the runtime shorten its history."),
    "/help": ("", "Show this list."),
    "/exit": ("", "Leave. So does Ctrl-D."),
}


def is_command(line: str) -> bool:
    """Whether a line is meant as a slash command. One that begins with a path is not."""
    return re.match(r"/[a-z]+(\s|$)", line) is not None


class ChatCommands:
    """Holds the chat's current `session`, and runs slash commands on it through `portal`."""

    def __init__(
        self, portal: BlockingPortal, host: Host, key: str | None, model: str | None
    ) -> None:
        self._portal, self._host, self._model = portal, host, model
        self.session = self._open(_new_key() if key is None else key)

    def run(self, line: str) -> None:
        """Raises `HostError` if the command fails or is unknown."""
        match line.split():
            case ["/new"]:
                self.session = self._open(_new_key())
                print_note(f"This is the new session {self.session.key}.")
            case ["/reset"]:
                self._portal.call(self.session.reset)
                print_note(f"Session {self.session.key} starts afresh.")
            case ["/turns"]:
                print_turns(self._turns())
            case ["/fork", *words] if len(words) <= 2:
                self._fork(*words)
            case ["/rewind", *words] if len(words) <= 1:
                self._rewind(self._find_turn(*words))
            case ["/diff", *words] if len(words) <= 1:
                self._show_diff(self._find_turn(*words))
            case ["/usage"]:
                print_usage(self._portal.call(self.session.usage))
            case ["/model"]:
                self._list_models()
            case ["/model", ref]:
                self._set_model(None if ref == "default" else ref)
            case ["/status"]:
                print_status(self._portal.call(self.session.status))
            case ["/help"]:
                for name, (arguments, about) in HELP.items():
                    print_line(paint(name, bold=True), f" {arguments}".ljust(20 - len(name)), about)
            case _:
                raise InputError(
                    f"{line!r} is not a command; see /help, or put words before it to send it"
                )

    def _open(self, key: str) -> Session:
        return self._host.session(key, model=self._model)

    def _turns(self) -> list[TranscriptEntry]:
        return first_entries(self._portal.call(self.session.transcript))

    def _find_turn(self, id: str | None = None) -> str:
        """Check that a turn is of this session. With no id, find the user's last turn."""
        turns = self._turns()
        if id is None:
            if spoken := [turn.turn_id for turn in turns if turn.role == "user"]:
                return spoken[-1]
            raise InputError("this session has no turns yet")
        if all(turn.turn_id != id for turn in turns):
            raise InputError(f"this session has no turn {id!r}; /turns lists them")
        return id

    def _fork(self, key: str | None = None, at: str | None = None) -> None:
        parent, at = self.session, at and self._find_turn(at)
        self.session = self._portal.call(lambda: parent.fork(key or _new_key(), at=at))
        print_note(f"This is the new session {self.session.key}. {parent.key} stays as it was.")

    def _rewind(self, id: str) -> None:
        print_note(undone(self._portal.call(self.session.rewind, id)))

    def _show_diff(self, id: str) -> None:
        turn = self._portal.call(self._host.turn, id)
        result = self._portal.call(turn.status).result
        if result is None:
            print_note("That turn has not ended yet.")
        elif result.diff is None:
            print_note(
                "That turn has no diff. It ran in no git workspace, or in a deleted session."
            )
        elif not result.diff:
            print_note("That turn changed no files.")
        elif sys.stdout.isatty():
            print_patch(result.diff)
        else:
            print_data(result.diff.removesuffix("\n"))

    def _list_models(self) -> None:
        current = self._portal.call(self.session.status).model
        known = (info.model for info in self._portal.call(self._host.models))
        for model in dict.fromkeys([current, *known]):
            print_line(paint(f"{'*' if model == current else ' '} {model}", bold=model == current))

    def _set_model(self, ref: str | None) -> None:
        self._portal.call(self.session.set_model, ref)
        status = self._portal.call(self.session.status)
        print_note(f"The next turn uses {status.model} on {status.runtime}.")


def _new_key() -> str:
    return f"chat-{datetime.now():%Y%m%d}-{os.urandom(3).hex()}"
