"""Text as search tokens, the same way for what is stored and for what is typed.

FTS5's own tokenizers drop symbols, so `c++` would find `c`, and they cannot split scripts that
are written without spaces. So we tokenize here, and FTS5 only splits on spaces. The tokens are
part of the store's format: changing them takes a migration that indexes everything again.
"""

import re
import unicodedata

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_UNSPACED += "\U00020000-\U0003ffff"
_TOKEN = rf"([^\W_{_UNSPACED}]+)|(\S)"
_ASCII_TOKEN = r"([a-z0-9]+)|(\S)"  # The same on ASCII, without the other's 2 ms to compile.
_ACCENTS = re.compile("[\u0300-\u036f\ufe0f]")
_CURLY_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
# Punctuation that belongs to the sentence around a word, not to the word.
_EDGING = "\"'`.,;:!?()[]{}\u00ab\u00bb\u3001\u3002\u300c\u300d"


def index_words(text: str) -> str:
    """The tokens of a text, with spaces between them."""
    return _tokens(_fold(text))


def match_query(words: str) -> str:
    """An FTS5 query for entries that hold every word. Empty if there is no word."""
    terms = (_tokens(word.strip(_EDGING) or word) for word in _fold(words).split())
    return " ".join(f'"{term}"' for term in terms)


def _fold(text: str) -> str:
    if not text.isascii():
        bare = _ACCENTS.sub("", unicodedata.normalize("NFKD", text))
        text = unicodedata.normalize("NFC", bare).translate(_CURLY_QUOTES)
    return text.casefold()


def _tokens(folded: str) -> str:
    found = re.findall(_ASCII_TOKEN if folded.isascii() else _TOKEN, folded)
    # The section sign is never part of a word, so a spelt-out symbol cannot collide with one.
    return " ".join([word or f"§{ord(symbol):x}" for word, symbol in found])
