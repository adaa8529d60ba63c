"""`dask cuda worker` on a run's configuration: `python -m ibstack.runtime.gpu.launcher LAYOUT ARGUMENT...`."""

import ctypes
import os
import pickle
import signal
import sys
import traceback
from functools import partial
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.run.directory import RunDirectory
from ibstack.runtime.code_folders import job_module_folders
from ibstack.runtime.startup.dask_settings import configure_job
from ibstack.runtime.startup.environment import ignore_ucx_files

_PR_SET_PDEATHSIG = 1


def main(layout_file: Path, arguments: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    import click
    import dask.config

    from ibstack.runtime.gpu.nanny import GpuNanny, record_failure, root_cause

    layout = pickle.loads(layout_file.read_bytes())
    dask.config.set({"cudf-spill-warning": False})  # ibstack has told the scheduler and the clients
    try:
        import dask_cuda.cli
        import dask_cuda.cuda_worker

        # The command has no option that differs from one GPU to the next.
        dask_cuda.cuda_worker.Nanny = partial(GpuNanny, layout=layout)
        dask_cuda.cli.worker.main(arguments, "dask cuda worker", standalone_mode=False)
    except click.UsageError as error:
        record_failure(layout.reports, IbstackError(f"dask-cuda: {error.format_message()}", "correct gpu.options."))
        return 1
    except Exception as error:
        traceback.print_exc()
        failure = IbstackError(f"dask-cuda could not start: {root_cause(error)}.", "check the gpu settings.")
        record_failure(layout.reports, failure)
        return 1
    return 0


# Each worker that a nanny spawns runs this module again, under the second name.
if __name__ in ("__main__", "__mp_main__"):
    _run = RunDirectory(Path(os.environ["IBSTACK_RUN"]))
    if _run.record.spec.uses_ucx:
        ignore_ucx_files()
    configure_job(_run)
if __name__ == "__main__":
    # Last, so that a user's random.py cannot take the place of a library's.
    sys.path += job_module_folders(_run.record)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
