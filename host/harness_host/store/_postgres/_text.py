"""Any Python string as PostgreSQL's `text`, which takes neither NUL nor half a surrogate pair.

Those are stored as U+0001 and four hex digits, and so is U+0001 itself. Keys that hold a NUL thus
keep their order and their prefixes.
"""

import hashlib
import re

import psycopg
from psycopg.abc import Buffer
from psycopg.adapt import AdaptersMap, Dumper, Loader
from psycopg.pq import Format

_UNSTORABLE = re.compile("[\0\1\ud800-\udfff]")
_ESCAPED = re.compile("\1([0-9a-f]{4})")


def hashed(text: str) -> bytes:
    """What an index holds of a string that may be too long for it."""
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()


class _TextDumper(Dumper):
    def dump(self, obj: str) -> bytes:
        return _UNSTORABLE.sub(lambda found: f"\1{ord(found[0]):04x}", obj).encode()


class _TextLoader(Loader):
    def load(self, data: Buffer) -> str:
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), str(data, "utf-8"))


class _BinaryTextLoader(_TextLoader):
    format = Format.BINARY


ADAPTERS = AdaptersMap(psycopg.adapters)
"""The `context` of each connection, whose client encoding must be UTF-8."""
ADAPTERS.register_dumper(str, _TextDumper)
ADAPTERS.register_loader("text", _TextLoader)
ADAPTERS.register_loader("text", _BinaryTextLoader)
