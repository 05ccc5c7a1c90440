"""The least that Temporal needs to run a session's work in order. Its argument is the address.

A signal makes the session's workflow run one activity, which prints the time at which it began.
The workers and the activity have the options that harness_host/_temporal gives its own. There is no
store, no timer and no second thread.
"""

import asyncio
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from temporalio import activity, worker, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy

WORKFLOWS, ACTIVITIES = "bare", "bare/activities"


@activity.defn
async def start() -> None:
    print(time.monotonic(), flush=True)


@workflow.defn
class Session:
    def __init__(self) -> None:
        self._due = 0

    @workflow.signal
    def wake(self) -> None:
        self._due += 1

    @workflow.run
    async def run(self) -> None:
        while True:
            await workflow.wait_condition(lambda: self._due > 0)
            self._due -= 1
            await workflow.execute_activity(
                start,
                task_queue=ACTIVITIES,
                schedule_to_start_timeout=timedelta(hours=1),
                start_to_close_timeout=timedelta(days=1),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )


async def submit(client: Client, id: str) -> None:
    await client.start_workflow(
        Session.run,
        id=id,
        task_queue=WORKFLOWS,
        task_timeout=timedelta(seconds=2),
        start_signal="wake",
    )


async def work(address: str) -> None:
    client = await Client.connect(address)
    for_workflows = worker.Worker(
        client,
        task_queue=WORKFLOWS,
        workflows=[Session],
        workflow_task_executor=ThreadPoolExecutor(2),
        workflow_runner=worker.UnsandboxedWorkflowRunner(),
        workflow_task_poller_behavior=worker.PollerBehaviorSimpleMaximum(2),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        max_concurrent_workflow_tasks=8,
    )
    for_activities = worker.Worker(
        client,
        task_queue=ACTIVITIES,
        activities=[start],
        activity_task_poller_behavior=worker.PollerBehaviorSimpleMaximum(1),
    )
    await asyncio.gather(for_workflows.run(), for_activities.run())


if __name__ == "__main__":
    asyncio.run(work(sys.argv[1]))
