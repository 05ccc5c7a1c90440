"""The names of a store's task queues, workflows and schedule in Temporal."""

import hashlib

import msgspec


class Names:
    """Names that no other store or task queue has, and that do not give a session's key away.

    The store's `identity` salts each hash, so even a key that is easy to guess cannot be confirmed
    from a workflow's id. Workflows use no store, so all run on the configured `task_queue`. An
    activity must reach a worker of its own store, so its queue begins with `queues`.
    """

    def __init__(self, task_queue: str, identity: str) -> None:
        self.task_queue, self._identity = task_queue, identity
        self.queues = f"{task_queue}/{self._hash()[:12]}"
        self.schedule = f"{self.queues}/sweep"

    def workflow(self, session: str) -> str:
        return f"{self.queues}/{self._hash(session)[:32]}"

    def _hash(self, *parts: str) -> str:
        data = msgspec.json.encode([self._identity, self.task_queue, *parts])
        return hashlib.sha256(data).hexdigest()


def turn_queue(queues: str, node: str | None = None) -> str:
    """The queue of one node's workers, or else of all. A worker polls it only while it has room."""
    return f"{queues}/turns" if node is None else f"{queues}/turns/{node}"


def control_queue(queues: str) -> str:
    """The queue for settling and sweeping, which even a full worker polls."""
    return f"{queues}/control"
