"""One of a run's worker jobs, written as the batch script that a dask-jobqueue user expects to read."""

import shlex
from dataclasses import replace

from ibstack.core.run.directory import RunDirectory
from ibstack.core.slurm import jobs


def _options_and_command(run: RunDirectory) -> tuple[list[str], list[str]]:
    record, group = run.record, run.record.groups[0]
    (array,) = jobs.split(group, group.workers_per_node, 0)
    plain = replace(record.spec.slurm, submit_command=())
    words = list(jobs.array_request(plain, run.path, record.job_name("workers"), group, array).sbatch)
    first = next(place for place, word in enumerate(words) if not word.startswith("-"))
    return [word for word in words[:first] if word != "--parsable"], words[first:]


def job_header(run: RunDirectory) -> str:
    return "\n".join(f"#SBATCH {shlex.quote(option)}" for option in _options_and_command(run)[0])


def job_script(run: RunDirectory) -> str:
    record, group = run.record, run.record.groups[0]
    workers = f"--nworkers {group.workers_per_node} --nthreads {group.threads} --memory-limit {group.memory_per_worker}"
    places = [f"in {record.image}" if record.spec.has_image else "on the node itself"]
    if record.spec.python_env:
        places.append(f"on {record.spec.python_env}")
    remarks = [f"It starts workers as `dask worker {workers}` would,", f"{', '.join(places)}."]
    if record.spec.prologue:
        remarks += ["First it runs:", *(f"  {line}" for line in record.spec.prologue.splitlines())]
    command = shlex.join(["bash", *_options_and_command(run)[1]])
    return "\n".join(["#!/usr/bin/env bash", "", job_header(run), "", *(f"# {line}" for line in remarks), command, ""])
