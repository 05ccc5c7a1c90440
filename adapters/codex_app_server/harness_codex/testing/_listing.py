"""The pages of the fake's lists: threads, turns and items."""

import os
import re
from collections.abc import Iterable

from harness_codex.testing._steps import Json
from harness_codex.testing._threads import SOURCE, Thread
from harness_codex.testing._wire import Refusal

_PAGE, _LARGEST_PAGE = 25, 100
_NO_THREAD_HAS = ("sectionId", "projectId", "parentThreadId", "ancestorThreadId")


def list_threads(threads: Iterable[Thread], params: Json, provider: str) -> Json:
    """`provider` is the configured one, whose threads are listed unless the client names others."""
    key = params.get("sortKey") or "created_at"
    if key == "section_position" and not params.get("sectionId"):
        raise Refusal("section-position sorting requires a section filter")
    chosen = (thread for thread in threads if _matches(thread, params, provider))
    return _page(((thread.times[key], thread.describe()) for thread in chosen), params, "desc")


def list_turns(thread: Thread, params: Json) -> Json:
    return _page(enumerate(list(thread.turns.values())), params, "desc")


def list_items(thread: Thread, params: Json) -> Json:
    turns = [
        turn for turn in list(thread.turns.values()) if params.get("turnId") in (None, turn["id"])
    ]
    entries = ({"turnId": turn["id"], "item": item} for turn in turns for item in turn["items"])
    return _page(enumerate(entries), params, "asc")


def _matches(thread: Thread, params: Json, provider: str) -> bool:
    if thread.preview is None or any(params.get(field) for field in _NO_THREAD_HAS):
        return False
    providers, folders = params.get("modelProviders"), params.get("cwd")
    providers = [provider] if providers is None else providers
    folders = [folders] if isinstance(folders, str) else folders
    term = params.get("searchTerm") or ""
    return (
        thread.archived == bool(params.get("archived"))
        and (not providers or thread.options["modelProvider"] in providers)
        and (folders is None or thread.options["cwd"] in map(os.path.abspath, folders))
        and SOURCE in (params.get("sourceKinds") or [SOURCE])
        and thread.id not in (params.get("excludedThreadIds") or ())
        and (term in thread.preview or term in (thread.name or ""))
    )


def _page(placed: Iterable[tuple[int, Json]], params: Json, direction: str) -> Json:
    """One page of entries, each given with its place in the order.

    A cursor is the place after which a page starts, so entries may come and go between pages.
    """
    sign = 1 if (params.get("sortDirection") or direction) == "asc" else -1
    rest = sorted(placed, key=lambda pair: sign * pair[0])
    if (cursor := params.get("cursor")) is not None:
        if not re.fullmatch(r"-?[0-9]{1,20}", cursor):
            raise Refusal(f"invalid cursor: {cursor}")
        rest = [pair for pair in rest if sign * pair[0] > sign * int(cursor)]
    limit = params.get("limit")
    page = rest[: _PAGE if limit is None else min(max(limit, 1), _LARGEST_PAGE)]
    return {
        "data": [entry for _, entry in page],
        "nextCursor": str(page[-1][0]) if len(rest) > len(page) else None,
        # With the direction reversed, this cursor starts at the first entry of this page.
        "backwardsCursor": str(page[0][0] + sign) if page else None,
    }
