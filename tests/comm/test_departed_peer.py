"""A worker does not wait for a peer of whose departure it has been told."""

import asyncio
import socket

from distributed import Scheduler
from distributed.worker_state_machine import AcquireReplicasEvent

from ibstack.runtime.dask_internals.worker import QuietWorker


def test_a_fetch_that_began_just_before_the_news_is_given_up():
    async def main():
        async with (
            Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
            QuietWorker(scheduler.address, host="127.0.0.1") as worker,
        ):
            with socket.socket() as refusing:
                refusing.bind(("127.0.0.1", 0))
                peer = f"tcp://127.0.0.1:{refusing.getsockname()[1]}"
                worker.handle_stimulus(AcquireReplicasEvent(who_has={"x": [peer]}, nbytes={"x": 1}, stimulus_id="a"))
                assert peer in worker.state.in_flight_workers
                worker.stream_handlers["remove-worker"](worker=peer, stimulus_id="b")
                for _ in range(200):  # Dask's own timeout is 30 s.
                    if not worker.state.in_flight_workers:
                        break
                    await asyncio.sleep(0.05)
                assert not worker.state.in_flight_workers

    asyncio.run(main())
