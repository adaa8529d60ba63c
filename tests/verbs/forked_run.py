"""forked_run.py CLIENT_CODE [RUNS SCRATCH MIB]: the real scheduler and two real agents, and that code as their client.

There is no Slurm. The first node is diskless, and the second has its scratch folder in SCRATCH. MIB is a worker's limit.

It runs in the guest's container. Under emulation, importing Dask takes half a minute, so it is imported once and each
role is forked from this process.
"""

import os
import platform
import runpy
import sys
import tempfile
import time
import traceback
from importlib import metadata
from pathlib import Path

from ibstack.core.records import write_record
from ibstack.core.run.directory import FOLDERS, RunDirectory
from ibstack.core.run.files import QueuedJobs, RunRecord
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.jobs import Array, Group
from ibstack.core.units import MIB
from ibstack.host.runs.certificate import write_certificate
from ibstack.runtime.startup.dask_settings import configure_job

PATIENCE = {"distributed.comm.timeouts.connect": "300s", "distributed.comm.timeouts.tcp": "300s"}
SPEC = Spec(workers=2, workers_per_node=1, rdma="require", dashboard="off", dask=PATIENCE)


def make_run(runs, memory):
    run = RunDirectory(Path(tempfile.mkdtemp(dir=runs)))
    for folder in FOLDERS:
        (run.path / folder).mkdir()
    group = Group(
        "cpu", 2, workers_per_node=1, threads=1, memory_per_worker=memory, nodes_per_job=1, array_limit=2, options=()
    )
    versions = {name: metadata.version(name) for name in ("dask", "distributed")} | {
        "python": platform.python_version()
    }
    record = RunRecord("forked", "token", "", time.time(), "", str(run.path), (group,), 3600, versions, spec=SPEC)
    write_record(run.record_file, record)
    array = Array(0, "cpu", tasks=2, nodes_per_task=1, workers=2, job_id="2")
    write_record(run.jobs_file, QueuedJobs(scheduler="1", arrays=(array,)))
    write_certificate(run.key_file)
    return run


def become_a_node(name):
    """ibstack and UCX take processes with different IPC namespaces for different nodes."""
    if (cgroup := Path("/sys/fs/cgroup", name)).exists():
        (cgroup / "cgroup.procs").write_text("0")
    uid = os.getuid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWIPC)
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    os.environ.update(IBSTACK_HOST=name, IBSTACK_JOB_STARTED=str(time.time()))


def fork_role(run, node, scratch_root, role, *arguments):
    """Does what a job script would. The role ends with this process, which holds its standard input open."""
    scratch = Path(tempfile.mkdtemp(dir=scratch_root))
    os.mkfifo(scratch / "to-shell")
    from_script, to_role = os.pipe()
    if os.fork():
        return
    try:
        os.close(to_role)
        os.dup2(from_script, 0)
        os.dup2(2, 1)
        become_a_node(node)
        sys.argv[1:] = [str(run.path), str(scratch), *arguments]
        runpy.run_module(f"ibstack.runtime.{role}", run_name="__main__")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def main(client_code, runs=None, scratch_root=None, mib="2048"):
    run = make_run(runs, int(mib) * MIB)
    os.environ["IBSTACK_RUN"] = str(run.path)
    configure_job(run)
    sys.modules["pandas"] = sys.modules["pyarrow"] = None  # Agents would import them, and arrays do not need them.
    import dask.array  # noqa: F401
    import distributed  # noqa: F401

    fork_role(run, "n0", None, "scheduler")
    for index, root in enumerate(("/dev/shm", scratch_root)):
        fork_role(run, f"n{index + 1}", root, "agent", "0", "cpu", "2", "1", "2", str(index))
    exec(client_code, {"__name__": "__main__"})


if __name__ == "__main__":
    main(*sys.argv[1:])
