"""What the search index holds of an entry."""

import zlib

_BUCKETS = 1 << 15  # Part of the schema's format.


def buckets(words: bytes) -> str:
    """The numbers of the buckets into which some search tokens fall, as an SQL array.

    A GIN index never lets go of a key, so it must not hold the words of a session that may be
    deleted. Numbers also bound the length of a key, and the keys of one entry. Many words share
    each bucket, and a search checks the entries that the index suggests.
    """
    numbers = {zlib.crc32(token) % _BUCKETS for token in set(words.split())}
    return f"{{{','.join(map(str, numbers))}}}"
