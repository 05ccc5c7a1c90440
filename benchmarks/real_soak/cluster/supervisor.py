"""Plays the plan on a cluster, and adds what the machines and the servers show to the ledger."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

import anyio
import anyio.abc
import psutil

from benchmarks.real_soak.cluster.fleet import ClusterFleet
from benchmarks.real_soak.cluster.ledger import ClusterLedger, Size
from benchmarks.real_soak.cluster.site import PRIVATE, open_site
from benchmarks.real_soak.durable import records
from benchmarks.real_soak.durable.ledger import Story
from benchmarks.real_soak.durable.model import SoakModel
from benchmarks.real_soak.durable.supervisor import Supervisor

SAMPLE_SECONDS = 1


class ClusterSupervisor(Supervisor):
    """The clients run out here, so no cut link reaches them, but each outage does."""

    _ledger: ClusterLedger
    _admitted = 0

    @contextmanager
    def _open_site(self, model: SoakModel, workers: int) -> Iterator[dict[str, object]]:
        ledger = self._ledger
        with (
            super()._open_site(model, workers) as config,
            open_site(self._folder, model, workers) as self._site,
        ):
            yield config | self._site.config(ledger.lease)
            ledger.left_on_servers += self._site.left_in_postgres(patience=2 * ledger.lease)
            ledger.told_to_temporal = self._site.search_temporal(PRIVATE)
            some_ids = (story.turn_id for story in islice(ledger.submitted(), 5))
            if not self._site.search_temporal("|".join(some_ids)):
                ledger.mishaps.append("the search of Temporal's database finds not even turns' ids")
        ledger.add_lapses()

    def _new_fleet(self, setup: records.Setup, processes: anyio.abc.TaskGroup) -> ClusterFleet:
        self._fleet = ClusterFleet(self._ledger, setup, processes, self._site)
        return self._fleet

    async def _wait_to_submit(self, story: Story) -> None:
        """Keep turns back for the faults to come, or a quick machine would finish before them."""
        await super()._wait_to_submit(story)
        await self._until(self._has_room, "the next fault never came")
        self._admitted += 1

    def _has_room(self) -> bool:
        ledger = self._ledger
        to_come = ledger.blows[ledger.dealt.total() :]
        if not to_come:
            return True
        # The last turns are kept back in any case, so that the run cannot end early.
        most = min(to_come[0].turns + 2 * len(ledger.sessions), len(ledger.stories) - 1)
        return self._admitted < most

    async def _watch(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(super()._watch)
            while True:
                await anyio.sleep(SAMPLE_SECONDS)
                for name, member in (self._clients | self._fleet.members()).items():
                    with suppress(psutil.NoSuchProcess):
                        self._ledger.sizes[name].append(_size(psutil.Process(member.process.pid)))


def _size(process: psutil.Process) -> Size:
    return Size(process.num_fds(), process.num_threads(), process.memory_info().rss / 2**20)
