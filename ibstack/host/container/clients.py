"""Runs a user's commands as clients of a run, on this host."""

import os
import resource
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ibstack.core.errors import InputError
from ibstack.core.run.dashboard_link import LINK_VARIABLE
from ibstack.core.run.directory import RunDirectory
from ibstack.host.assets import asset
from ibstack.host.container.output_copy import OutputCopy, pass_on_until
from ibstack.host.container.roles import role_command, role_variables
from ibstack.host.dask_files import link_template

_PARTING_SECONDS = 5


@contextmanager
def client_variables(run: RunDirectory, errors: int = 2) -> Iterator[tuple[dict[str, str], int]]:
    """Those of one client, and the descriptor that it has to inherit. Hints that it writes there appear on `errors`."""
    hints_out, hints_in = os.pipe()
    os.set_inheritable(hints_in, True)
    reader = ["/bin/bash", str(asset("slurm") / "hints.sh")]
    subprocess.Popen(reader, stdin=hints_out, stdout=subprocess.DEVNULL, stderr=errors)
    variables = role_variables() | {"IBSTACK_HINTS": str(hints_in)}
    if template := link_template(run.record.spec):  # It may come from a file that the container cannot see.
        variables[LINK_VARIABLE] = template
    try:
        yield variables, hints_in
    finally:
        os.close(hints_out)
        os.close(hints_in)


def run_clients(
    run: RunDirectory,
    command: Sequence[str],
    count: int,
    on_start: Callable[[int], None],
    meanwhile: Callable[[], None],
) -> list[int]:
    """Returns their exit statuses, in a shell's terms. `on_start` gets the pid of each, and `meanwhile` is called often."""
    processes: list[subprocess.Popen[bytes]] = []
    copies: list[OutputCopy] = []

    def have_ended() -> bool:
        return all(process.poll() is not None for process in processes)

    def look() -> bool:
        meanwhile()
        return have_ended()

    # Where both lead to one place, one stream keeps their order.
    targets = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    try:
        for index in range(count):
            own = [OutputCopy(target, run.logs / f"client-{index}.log") for target in targets]
            with client_variables(run, own[-1].inlet) as (variables, hints):
                process = subprocess.Popen(
                    role_command(run, "exec", f"{index}/{count}", *command),
                    stdin=subprocess.DEVNULL if index else None,
                    stdout=own[0].inlet,
                    stderr=own[-1].inlet,
                    env=variables,
                    pass_fds=[hints],
                )
            processes.append(process)
            on_start(process.pid)
            for copy in own:
                os.close(copy.inlet)
            copies += own
        pass_on_until(look, copies)
        while not look():  # They have closed their streams.
            time.sleep(0.02)
        statuses = [status if (status := process.wait()) >= 0 else 128 - status for process in processes]
        for index, status in enumerate(statuses):
            if status:
                with suppress(OSError), (run.logs / f"client-{index}.log").open("a") as log:
                    print(f"ibstack: the script exited with status {status}", file=log)
        return statuses
    finally:
        if not have_ended():
            _end(processes, copies)


def _end(processes: Sequence[subprocess.Popen[bytes]], copies: Sequence[OutputCopy]) -> None:
    deadline = time.monotonic() + _PARTING_SECONDS
    for process in processes:
        process.terminate()
    pass_on_until(lambda: time.monotonic() > deadline or all(p.poll() is not None for p in processes), copies)
    for process in processes:
        try:
            process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            process.kill()


def script_command(script: str, arguments: Sequence[str]) -> list[str]:
    """Python runs it, unless it is an executable of another kind, or `python` itself."""
    if script == "python" and arguments and not os.path.isfile(script):
        return [script, *arguments]
    if not os.path.isfile(script):
        raise InputError(f"the script {script} does not exist.", "check its path; ibstack's options come before it.")
    if not script.endswith(".py") and os.access(script, os.X_OK):
        return [os.path.abspath(script), *arguments]
    return ["python", script, *arguments]
