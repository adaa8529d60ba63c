"""Takes a dask-jobqueue batch script apart, as sbatch and bash would read it."""

import re
import shlex
from dataclasses import dataclass, replace
from itertools import takewhile

from ibstack.core.errors import InputError
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings import value_types
from ibstack.core.settings.conflict_rules import option_name
from ibstack.core.slurm import jobs
from ibstack.host.settings.jobqueue import reading_of

SCHEDULER_MARK = "tcp://scheduler-to-come:8786"
"""The address that a job gets before the scheduler is up. The line that has it starts the workers."""

_LONG_NAMES = {
    "-A": "--account",
    "-c": "--cpus-per-task",
    "-D": "--chdir",
    "-d": "--dependency",
    "-e": "--error",
    "-J": "--job-name",
    "-N": "--nodes",
    "-n": "--ntasks",
    "-o": "--output",
    "-t": "--time",
    "--tasks-per-node": "--ntasks-per-node",
    "--workdir": "--chdir",
}
_SHELL_OPERATOR = re.compile(r"\d?[<>]|[&|;]")


@dataclass(frozen=True)
class JobScript:
    shebang: str
    directives: tuple[str, ...]
    """sbatch's options, as --name=value. Of two with one name, the later counts."""
    prologue: tuple[str, ...]
    launcher: tuple[str, ...]
    """The words before the scheduler's address, such as python -m distributed.cli.dask_worker."""
    worker_options: tuple[str, ...]
    redirections: str
    epilogue: tuple[str, ...]


def parse(text: str) -> JobScript:
    lines = text.strip().splitlines()
    shebang = lines.pop(0) if lines and lines[0].startswith("#!") else ""
    # sbatch reads no further than the first command.
    header = list(takewhile(lambda line: not line.strip() or line.lstrip().startswith("#"), lines))
    body = lines[len(header) :]
    places = [number for number, line in enumerate(body) if SCHEDULER_MARK in line]
    if len(places) != 1:
        raise InputError(
            f"job_cls: {len(places)} lines of its script have the scheduler's address, and ibstack needs exactly one.",
            "start the workers by one command, and put the rest in job_script_prologue.",
        )
    first = last = places[0]
    while first and body[first - 1].endswith("\\"):
        first -= 1
    while body[last].endswith("\\"):
        last += 1
    before, _, after = "\n".join(body[first : last + 1]).replace("\\\n", "").partition(SCHEDULER_MARK)
    with reading_of("job_extra_directives"):
        directives = [option for line in header if line.startswith("#SBATCH") for option in options_in(line[7:])]
    with reading_of("worker_extra_args"):
        words = value_types.COMMAND.read(after)
        arguments = list(takewhile(lambda word: not _SHELL_OPERATOR.match(word), words))
        worker_options = value_types.OPTIONS.read(shlex.join(arguments))
    with reading_of("python"):
        launcher = value_types.COMMAND.read(before)
    redirections, epilogue = " ".join(words[len(arguments) :]), tuple(filter(str.strip, body[last + 1 :]))
    return JobScript(shebang, tuple(directives), tuple(body[:first]), launcher, worker_options, redirections, epilogue)


def options_in(directive: str) -> list[str]:
    try:
        words = shlex.split(directive, comments=True)
    except ValueError as error:
        raise InputError(f"{directive.strip()!r} has an open quote.", "close it.") from error
    return [_with_long_name(option) for option in value_types.OPTIONS.read(shlex.join(words))]


def _with_long_name(option: str) -> str:
    """sbatch also takes any abbreviation that fits only one option."""
    name = option_name(option)
    fitting = {long for long in _LONG_NAMES.values() if len(name) > 4 and long.startswith(name)}
    long = _LONG_NAMES.get(name) or (fitting.pop() if len(fitting) == 1 else None)
    return f"{long}={option.removeprefix(name).removeprefix('=')}" if long else option


def how_it_is_submitted(run: RunDirectory) -> str:
    """Comments for the end of a job's script."""
    record, group = run.record, run.record.groups[0]
    (array,) = jobs.split(group, group.workers_per_node, 0)
    plain = replace(record.spec.slurm, submit_command=())
    words = jobs.array_request(plain, run.path, record.job_name("workers"), group, array).sbatch
    options = [word for word in takewhile(lambda word: word.startswith("-"), words) if word != "--parsable"]
    place = f"in {record.image}" if record.spec.has_image else "with no container"
    lines = [f"# ibstack reads the script above, and forks those workers {place}. It submits:"]
    return "\n".join(["", *lines, *(f"##SBATCH {shlex.quote(option)}" for option in options), ""])
