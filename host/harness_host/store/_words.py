"""Text as search tokens, the same way for what is stored and for what is typed.

FTS5's own tokenizers drop symbols, so `c++` would find `c`, and they cannot split scripts that
are written without spaces. So we tokenize here, and FTS5 only splits on spaces. The tokens are
part of the store's format: changing them takes a migration that indexes everything again.
"""

import re
import unicodedata
from collections.abc import Iterator

from harness_protocol import Entry, entry_text

# In characters. Every session's writes wait while an entry is indexed.
_MESSAGE_INDEXED = 1 << 20
_TOOL_INDEXED = 8192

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
        text = " ".join([call.name, *_leaves(call.arguments), entry.text])[:_TOOL_INDEXED]
    return _fold(text).translate(_SPELLING)


def match_query(words: str) -> str:
    """An FTS5 query for entries that hold every word. Empty if there is no word."""
    terms = dict.fromkeys(word.strip(_EDGING) or word for word in _fold(words).split())
    return " ".join(f'"{term.translate(_SPELLING)}"' for term in terms)


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield str(value)


def _fold(text: str) -> str:
    if text.isascii():
        return text.lower()
    bare = re.sub(_ACCENTS, "", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", bare).casefold().translate(_PLAINER)
