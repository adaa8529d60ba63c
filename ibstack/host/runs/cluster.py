"""`ibstack.Cluster`: a handle on a run's Slurm jobs, which outlive the process that submitted them."""

from __future__ import annotations

import html
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ibstack
from ibstack.core.run.directory import RunDirectory, find_run
from ibstack.core.run.versions import check_versions
from ibstack.core.units import format_duration, parse_duration
from ibstack.host.runs import lifecycle
from ibstack.host.runs.launch import launch
from ibstack.host.runs.preparation import prepare
from ibstack.host.runs.readiness import wait_until_ready
from ibstack.host.runs.scaling import request_size
from ibstack.host.runs.status import Status, current_status, status_of
from ibstack.host.settings import layers

if TYPE_CHECKING:
    from distributed import Client


class Cluster:
    """Submits a run. Keywords are settings, laid over the settings files: `Cluster(workers=2000, time="2h")`.

    A section is a dict, `slurm={"partition": "gpu"}`. A bare number is seconds or bytes. Leaving a `with`
    block stops a run that this object submitted.
    """

    def __init__(self, *, config: str | os.PathLike[str] | None = None, profile: str | None = None, **settings: Any):
        spec = layers.load(settings, Path(config) if config else None, profile).spec
        submission = prepare(spec)
        for note in submission.notes:
            warnings.warn(note, stacklevel=2)
        lifecycle.sweep()
        self._run: RunDirectory = launch(submission)
        self._owned = True

    @classmethod
    def attach(cls, name: str | os.PathLike[str] | None = None) -> Cluster:
        """A handle on an existing run; by default IBSTACK_RUN, else the only live one, else the latest."""
        cluster = cls.__new__(cls)
        cluster._run, cluster._owned = find_run(name), False  # noqa: SLF001
        return cluster

    @property
    def name(self) -> str:
        """The run's name, which commands take."""
        return self._run.name

    @property
    def directory(self) -> Path:
        """The run's directory, which holds its logs."""
        return self._run.path

    def wait(self, workers: int | None = None, *, timeout: float | str | None = None) -> Status:
        """Until that many workers are connected; by default all, or min_workers.

        `timeout` is in seconds or like "2h"; by default there is none. Raises IbstackError after it, or if the run ends.
        """
        return wait_until_ready(self._run, workers, parse_duration(timeout) if isinstance(timeout, str) else timeout)

    def scale(self, workers: int) -> None:
        """Grow by new jobs, or shrink by retiring nodes with their data moved first. It does not wait for the workers."""
        request_size(self._run, workers)

    def status(self) -> Status:
        """The run as it is now."""
        return current_status(self._run)

    def stop(self) -> None:
        """End the run, and give its nodes back."""
        lifecycle.stop(self._run)

    def connect(self, *, timeout: float | str | None = None, **client_options: Any) -> Client:
        """Wait for the workers, and return a Client. This Python needs the image's versions of Python and Dask."""
        check_versions(self._run.record)
        self.wait(timeout=timeout)
        return ibstack.connect(self.directory, **client_options)

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owned:
            self.stop()

    def __repr__(self) -> str:
        status = status_of(self._run, [])
        return f"<ibstack.Cluster {self.name}: {status.state}, {status.workers} of {status.expected_workers} workers>"

    def _repr_html_(self) -> str:
        status = self.status()
        facts = {
            "State": ": ".join(filter(None, [status.state, status.reason])),
            "Workers": f"{status.workers:,} of {status.expected_workers:,}",
            "Transport": "; ".join(sorted({node.transport for node in status.nodes})),
            "Scheduler": status.address,
            "Time left": status.time_left and format_duration(status.time_left),
            "Directory": status.directory,
        }
        rows = "".join(f"<tr><th>{k}</th><td>{html.escape(str(v))}</td></tr>" for k, v in facts.items() if v)
        return f"<table><caption>ibstack run {html.escape(self.name)}</caption>{rows}</table>"
