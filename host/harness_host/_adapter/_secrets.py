"""Telling the far side's own keys from those that its host has sent."""

import os

from harness_protocol import Secrets


class FarSecrets(Secrets):
    """`own` also gets each key that comes from this machine's variables.

    The host cannot know those, so they are masked here, even in an answer. A variable's name is
    not enough for that: with POSTGRES_PASSWORD=postgres, it would garble answers and diffs.
    """

    def __init__(self) -> None:
        super().__init__()
        self.own = Secrets()

    def add(self, key: str | None, *, of_tenant: bool = False) -> None:
        super().add(key, of_tenant=of_tenant)
        if key and not of_tenant and any(key in value for value in os.environ.values()):
            self.own.add(key)
