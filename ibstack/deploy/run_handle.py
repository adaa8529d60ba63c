"""The handle on a run that Cluster, SLURMCluster and SLURMRunner share."""

from __future__ import annotations

import os
import re
import sys
import warnings
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from ibstack.core.files import write_json
from ibstack.core.run.dashboard_link import plain_link
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import AdaptRequest, RunState
from ibstack.core.run.security_loader import install_security_loader
from ibstack.core.run.waiting import wait_for_state
from ibstack.host.runs import lifecycle, scaling
from ibstack.host.runs.dashboard import configured_link
from ibstack.host.runs.owner_watch import watch_owner
from ibstack.host.runs.python_submit import SubmitRequest, place

if TYPE_CHECKING:
    from distributed import Security


def notes_of_nodes(state: RunState, known: Iterable[str] = ()) -> list[str]:
    """One note of each kind that is not yet known. Those of a thousand nodes differ only in their numbers."""
    kinds = {re.sub(r"\d+", "", note): note for node in state.nodes for note in node.notes}
    known_kinds = {re.sub(r"\d+", "", note) for note in known}
    return [note for kind, note in kinds.items() if kind not in known_kinds]


class RunHandle:
    def __init__(self, directory: RunDirectory):
        self.directory = directory

    @classmethod
    def submit(cls, order: SubmitRequest) -> RunHandle:
        receipt = place(order)
        for note in receipt.notes:
            warnings.warn(note, stacklevel=3)
        return cls(RunDirectory(Path(receipt.path)))

    @cached_property
    def scheduler(self) -> RunState:
        """Its first state, for its addresses. It waits for as long as the scheduler's job is queued."""
        queue = lifecycle.QueueWatch(self.directory)  # Only Slurm knows of a job that can never start.
        return wait_for_state(self.directory, None, ready=False, meanwhile=queue.latest)

    def address(self) -> str:
        """`Client(address)` then works in this process and its children."""
        self.directory.raise_if_ended()
        install_security_loader()
        return self.scheduler.address

    def join(self) -> Security:
        from ibstack.runtime.client.joining import join

        return join(self.directory, self.scheduler)

    def dashboard_link(self) -> str:
        if "distributed" in sys.modules:
            from ibstack.runtime.dask_internals.dashboard_links import dashboard_link

            return dashboard_link(self.scheduler)
        return configured_link(self.directory.record.spec, self.scheduler) or plain_link(self.scheduler)

    def write_scheduler_file(self, path: str | os.PathLike[str]) -> None:
        """As Dask's scheduler would. It holds the address, and no key."""
        write_json(Path(path), {"type": "Scheduler", "address": self.address()})

    def scale(
        self, workers: int, *, pool: str | None = None, drops_data: bool = False, leaving: tuple[str, ...] = ()
    ) -> None:
        scaling.request_size(self.directory, workers, pool=pool, drops_data=drops_data, leaving=leaving)

    def adapt(self, wish: AdaptRequest, pool: str | None = None) -> None:
        scaling.request_adapt(self.directory, wish, pool)

    def stop_adapting(self) -> None:
        scaling.stop_adapting(self.directory)

    def end_with_this_process(self) -> None:
        watch_owner(self.directory, os.getpid())

    def stop(self) -> None:
        lifecycle.stop(self.directory)
