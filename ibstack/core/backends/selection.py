"""The one place that knows which back end a role has."""

from pathlib import Path

from ibstack.core.backends.backend import Backend
from ibstack.core.backends.queue import Queue
from ibstack.core.backends.unqueued import AllocationSteps, CallingHost
from ibstack.core.run.files import ROLES, BackendName, RunRecord
from ibstack.core.settings.spec import Spec


def choose_backends(spec: Spec) -> dict[str, BackendName]:
    usual: BackendName = "allocation" if spec.here else "queue"
    return {"scheduler": "host" if spec.scheduler.where == "here" else usual, "workers": usual, "clients": usual}


def backend_of(record: RunRecord, run_path: Path, role: str) -> Backend:
    match record.backends.get(role, "queue"):
        case "allocation":
            return AllocationSteps(run_path, tuple(record.room.items()))
        case "host":
            return CallingHost(run_path)
        case _:
            return Queue(record.spec.slurm.addressed(), record.user)


def job_names_by_backend(record: RunRecord, run_path: Path) -> dict[Backend, list[str]]:
    """So that each is asked once."""
    names: dict[Backend, list[str]] = {}
    for role in ROLES:
        names.setdefault(backend_of(record, run_path, role), []).append(record.job_name(role))
    return names
