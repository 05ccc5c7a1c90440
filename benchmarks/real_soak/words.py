"""The marked words by which a text is traced from the model to the transcript and the disk."""

import re
from typing import NamedTuple

from benchmarks.real_soak.plan import Act

PATTERN = r"soak(\d+)x(\d+)(prompt|result|steer|answer|summary)"


class Word(NamedTuple):
    """A word that belongs to one part of one act, such as `soak12x3answer`."""

    session: int
    number: int
    part: str

    def __str__(self) -> str:
        return f"{self.act}{self.part}"

    @property
    def act(self) -> str:
        return f"soak{self.session}x{self.number}"


def word(act: Act, part: str) -> Word:
    return Word(act.session, act.number, part)


def words_in(text: str) -> list[Word]:
    return [Word(int(a), int(b), part) for a, b, part in re.findall(PATTERN, text)]


def answer_to(act: Act) -> str:
    """The model's answer. Its word comes last, so a text that holds the word is whole."""
    return f"{'Here is a little more. ' * 8}{word(act, 'answer')}"
