"""`ibstack.Cluster`: a handle on a run's Slurm jobs, which outlive the process that submitted them."""

from __future__ import annotations

import asyncio
import html
import math
import os
from collections.abc import Awaitable, Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ibstack
from ibstack.core.run.directory import find_run
from ibstack.core.run.versions import check_versions
from ibstack.core.units import parse_duration
from ibstack.deploy.run_handle import RunHandle
from ibstack.host.runs.python_submit import SubmitRequest
from ibstack.host.runs.readiness import wait_until_ready
from ibstack.host.runs.scaling import adapt_request
from ibstack.host.runs.status import Status, current_status, status_of, time_left_in_words

if TYPE_CHECKING:
    from distributed import Client, Security


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()

    def _ipython_display_(self) -> None:
        """A notebook's cell has a running loop too, and is to show nothing."""


class Cluster:
    """Submits a run. Keywords are settings, laid over the settings files: `Cluster(workers=2000, time="2h")`.

    A section is a dict, `slurm={"partition": "gpu"}`. A bare number is seconds or bytes. With `workers=0`
    it starts empty. `Client(cluster)` connects. Leaving a `with` block stops a run that this object submitted.
    It is not a subclass of Dask's cluster: use `wait` for `wait_for_workers`, and `connect` for `get_client`.
    """

    def __init__(self, *, config: str | os.PathLike[str] | None = None, profile: str | None = None, **settings: Any):
        self._run = RunHandle.submit(SubmitRequest(settings, os.fspath(config) if config else None, profile))
        self._owned = True

    @classmethod
    def attach(cls, name: str | os.PathLike[str] | None = None) -> Cluster:
        """A handle on an existing run; by default IBSTACK_RUN, else the only live one, else the latest."""
        cluster = cls.__new__(cls)
        cluster._run, cluster._owned = RunHandle(find_run(name)), False  # noqa: SLF001
        return cluster

    @property
    def name(self) -> str:
        """The run's name, which commands take."""
        return self._run.directory.name

    @property
    def directory(self) -> Path:
        """The run's directory, which holds its logs."""
        return self._run.directory.path

    @property
    def scheduler_address(self) -> str:
        """Waits for the scheduler, and gives its address. `Client(address)` then works in this process and its children."""
        return self._run.address()

    @property
    def security(self) -> Security:
        """The run's certificate, as `Client(cluster)` asks for it."""
        return self._run.join()

    @property
    def dashboard_link(self) -> str:
        """The dashboard's link, with the run's secret, or empty if it is off. It follows distributed.dashboard.link."""
        self._run.directory.raise_if_ended()
        return self._run.dashboard_link()

    def wait(self, workers: int | None = None, *, timeout: float | str | None = None) -> Status:
        """Wait until that many workers are connected, not counting those being replaced; by default all, or min_workers.

        `timeout` is in seconds or like "2h"; by default there is none. Raises IbstackError after it, or if the run ends.
        """
        seconds = parse_duration(timeout) if isinstance(timeout, str) else timeout
        return wait_until_ready(self._run.directory, workers, seconds)

    def scale(self, workers: int, *, pool: str | None = None) -> None:
        """Grow by new jobs, or shrink by retiring nodes with their data moved first. It does not wait for the workers.

        `pool` names one of `pools`. By default the ordinary workers are meant.
        """
        self._run.scale(workers, pool=pool)

    def adapt(self, minimum: int = 0, maximum: float = math.inf, *, pool: str | None = None) -> None:
        """Follow the load between these numbers of workers, as the adapt setting does, until the next `scale`."""
        self._run.adapt(adapt_request(minimum, maximum, self._run.directory.record.spec.adapt_wait), pool)

    def status(self) -> Status:
        """The run as it is now."""
        return current_status(self._run.directory)

    def stop(self) -> None:
        """End the run, and give its nodes back."""
        self._run.stop()

    def close(self) -> Awaitable[None] | None:
        """As `stop`, by Dask's name for it."""
        self.stop()
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return None
        return _Done()  # Client.shutdown() awaits it.

    def connect(self, *, timeout: float | str | None = None, **client_options: Any) -> Client:
        """Wait for the workers, and return a Client. This Python needs the run's versions of Python and Dask."""
        check_versions(self._run.directory.record)
        self.wait(timeout=timeout)
        return ibstack.connect(self.directory, **client_options)

    def __await__(self) -> Generator[None, None, Cluster]:
        """A Client awaits its cluster."""
        yield from ()
        return self

    def __enter__(self) -> Cluster:
        if self._owned:  # The run is not idle while the block works alone, and ends if the program is killed in it.
            self._run.end_with_this_process()
        return self

    def __exit__(self, *_: object) -> None:
        if self._owned:
            self.stop()

    def __repr__(self) -> str:
        status = status_of(self._run.directory, [])
        return f"<ibstack.Cluster {self.name}: {status.state}, {status.workers} of {status.expected_workers} workers>"

    def _repr_html_(self) -> str:
        status = self.status()
        facts = {
            "State": ": ".join(filter(None, [status.state, status.reason])),
            "Workers": f"{status.workers:,} of {status.expected_workers:,}",
            "Transport": "; ".join(sorted({node.transport for node in status.nodes})),
            "Scheduler": status.address,
            "Dashboard": status.address and self.dashboard_link,
            "Time left": time_left_in_words(status),
            "Directory": status.directory,
        }
        rows = "".join(f"<tr><th>{k}</th><td>{html.escape(str(v))}</td></tr>" for k, v in facts.items() if v)
        return f"<table><caption>ibstack run {html.escape(self.name)}</caption>{rows}</table>"
