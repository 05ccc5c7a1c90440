"""Text as search tokens, the same way for what is stored and for what is typed.

A symbol is a token, so that `c++` does not find `c`, and so is each character of a script that is
written without spaces. The tokens are part of the store's format: changing them takes a migration
that makes them again for every entry.
"""

import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain

from harness_protocol import Entry, entry_text

_BUCKETS = 4096
# In characters. Every session's writes wait while an entry is indexed.
_MESSAGE_INDEXED = 1 << 20
_TOOL_INDEXED = 8192
# Text is folded in pieces, which end between words if they can. No other thread runs during one
# call of `unicodedata.normalize`, and that takes quadratic time on a long run of accents.
_PIECE = re.compile(r".{1,1024}(?:\s|\Z)|.{1024}", re.DOTALL)

_UNSPACED = (
    range(0x0E00, 0x0F00),  # Thai and Lao
    range(0x1000, 0x10A0),  # Myanmar
    range(0x1780, 0x1800),  # Khmer
    range(0x3040, 0x3100),  # Kana
    range(0x3400, 0xA000),  # Han
    range(0xAC00, 0xD7B0),  # Hangul
    range(0x20000, 0x40000),  # More Han
)
# With Hebrew and Arabic vowel points, and the mark that asks for an emoji.
_ACCENTS = "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u064b-\u065f\ufe0f]"
# Curly quotes, and letters whose stroke Unicode does not count as an accent.
_PLAINER = str.maketrans("\u2018\u2019\u201c\u201dłøđħ\u0131", "''\"\"lodhi")
# Punctuation that belongs to the sentence around a word, not to the word.
_EDGING = "\"'`.,;:!?¡¿()[]{}\u00ab\u00bb\u3001\u3002\u300c\u300d"


class _Spelling(dict[int, str]):
    """For `str.translate`: letters and digits stay, and any other character becomes a token."""

    def __missing__(self, code: int) -> str:
        if (character := chr(code)).isspace():
            self[code] = " "
        elif character.isalnum() and not any(code in script for script in _UNSPACED):
            self[code] = character
        else:  # The section sign is never part of a word, so this cannot collide with one.
            self[code] = f" §{code:x} "
        return self[code]


_SPELLING = _Spelling()


def index_words(entry: Entry) -> str:
    """The tokens of an entry, with spaces between them."""
    if (call := entry.call) is None:
        text = entry_text(entry)[:_MESSAGE_INDEXED]
    else:  # Not as JSON, where a line's first word is glued to the escape before it.
        text = _start_of(chain([call.name], _leaves(call.arguments), [entry.text]))
    return "".join(_fold(piece).translate(_SPELLING) for piece in _PIECE.findall(text))


def match_query(words: str) -> list[str]:
    """The tokens of each word that a search asks for."""
    terms = dict.fromkeys(word.strip(_EDGING) or word for word in _fold(words).split())
    return [term.translate(_SPELLING) for term in terms]


def buckets(tokens: bytes) -> str:
    """What the search index holds of some tokens: the numbers of their buckets, in no order.

    The index keeps what is deleted from it until it is next merged, so it must not hold the words.
    Many words share each bucket, and a search checks the entries that the index suggests.
    """
    return " ".join({f"{zlib.crc32(token) % _BUCKETS:x}" for token in set(tokens.split())})


def _leaves(value: object) -> Iterator[str]:
    """The keys and values inside JSON data, in order, however deeply it nests."""
    unfinished: list[Iterator[object]] = [iter([value])]
    while unfinished:
        for item in unfinished[-1]:
            if isinstance(item, dict | list | tuple):
                inner = chain.from_iterable(item.items()) if isinstance(item, dict) else iter(item)
                unfinished.append(inner)
                break
            yield str(item)
        else:
            unfinished.pop()


def _start_of(texts: Iterable[str]) -> str:
    start = ""
    for text in texts:
        if len(start := f"{start}{text[:_TOOL_INDEXED]} ") > _TOOL_INDEXED:
            break
    return start[:-1][:_TOOL_INDEXED]


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", bare).casefold().translate(_PLAINER)
