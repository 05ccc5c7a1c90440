"""The error of a host that has lost its lease."""

from harness_host.store._turn_records import ClaimLostError


def lost_lease(location: str) -> ClaimLostError:
    return ClaimLostError(
        f"this host lost its lease in {location}, so it has stopped the turn; it was frozen, or "
        "could not reach the server, for most of store.leaseSeconds"
    )
