"""Matching a request's path against a template such as `/v1/turns/{id}`.

Starlette's router matches the decoded path, in which a key's `%2F` has become a separator.
"""

from urllib.parse import quote, unquote_to_bytes

from starlette.types import Scope

from harness_host.http._decoding import as_text


def mount_path(scope: Scope) -> str:
    """Where the app is mounted, as the start of a URL's path. It is empty at the root."""
    return quote(scope.get("root_path", "").rstrip("/"))


def segments_of(scope: Scope) -> list[bytes]:
    """The decoded segments of the path below the app's mount."""
    path, root = scope["path"], scope.get("root_path", "").rstrip("/")
    path = path.removeprefix(root) if path.startswith(f"{root}/") else path
    raw_path = (scope.get("raw_path") or b"").partition(b"?")[0]
    # The two end alike, but need not begin alike: a proxy's prefix may be in only one of them.
    segments, slashes = [], 0
    for raw in reversed(raw_path.split(b"/")):
        if slashes >= path.count("/"):
            break
        segments.append(segment := unquote_to_bytes(raw))
        slashes += 1 + segment.count(b"/")
    segments.reverse()
    if b"/".join([b"", *segments]).decode(errors="replace") == path:
        return segments
    # ASGI does not promise `raw_path`, and a middleware may have rewritten `path`.
    return [segment.encode(errors="replace") for segment in path.split("/")[1:]]


def names_in(template: str) -> list[str]:
    return [part[1:-1] for part in template.split("/") if part.startswith("{")]


def matches(template: str, segments: list[bytes]) -> bool:
    parts = template.split("/")[1:]
    return len(parts) == len(segments) and all(
        segment if part.startswith("{") else segment == part.encode()
        for part, segment in zip(parts, segments, strict=True)
    )


def values_in(template: str, segments: list[bytes]) -> dict[str, str]:
    """The value of each name of a template that matches."""
    return {
        part[1:-1]: as_text(segment, f"`{part[1:-1]}` in the path")
        for part, segment in zip(template.split("/")[1:], segments, strict=True)
        if part.startswith("{")
    }
