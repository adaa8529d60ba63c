"""Reads the allocation that this process is in."""

import os
import re
import time

from ibstack.core.errors import IbstackError, InputError, SlurmDown
from ibstack.core.slurm.commands import slurm_command
from ibstack.core.slurm.site import AllocatedNode, Allocation
from ibstack.core.units import MIB, slurm_seconds
from ibstack.host.slurm.adapter import Slurm

_A_YEAR = 365 * 86400
_HOW = "call it inside `salloc` or an sbatch script, or leave out --here."


def read_allocation(adapter: Slurm) -> Allocation:
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        raise InputError("--here needs an allocation, and this shell is in none.", _HOW)

    def show(*arguments: str) -> str:
        return adapter.call(slurm_command(adapter.settings.control_command, ["show", *arguments]), attempts=2)

    read_at = time.time()
    try:
        # The id of an array's last task also stands for all of its tasks.
        job = next(text for text in show("job", "--details", job_id).split("\n\n") if f"JobId={job_id} " in text)
    except (IbstackError, StopIteration) as error:
        if isinstance(error, SlurmDown | InputError):
            raise
        job = ""
    if "JobState=RUNNING" not in job:
        raise InputError(f"allocation {job_id}, which SLURM_JOB_ID names, is not running.", _HOW)
    nodes = [
        AllocatedNode(
            host, count_ids(ids), int(memory) * MIB, sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d+)", gres)))
        )
        for hosts, ids, memory, gres in re.findall(r"(?m)^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)(.*)", job)
        for host in (show("hostnames", hosts).split() if re.search(r"[\[,]", hosts) else [hosts])
    ]
    used, limit = (slurm_seconds(re.findall(rf"\b{name}=(\S+)", job)[0]) for name in ("RunTime", "TimeLimit"))
    return Allocation(job_id, tuple(nodes), limit - (used or 0) if limit else _A_YEAR, read_at)


def count_ids(ranges: str) -> int:
    ends = [part.split("-") for part in ranges.split(",")]
    return sum(int(pair[-1]) - int(pair[0]) + 1 for pair in ends)
