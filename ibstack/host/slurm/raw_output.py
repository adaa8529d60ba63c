"""What scontrol, sinfo, sacctmgr and squeue say of a site, as text."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ibstack.core.errors import IbstackError
from ibstack.core.slurm.commands import slurm_command, user_name
from ibstack.host.slurm.adapter import Slurm

_NODE_FORMAT = "%R|%c|%m|%D|%G|%f"
_ASSOCIATION_FIELDS = "Account,Partition,QOS,DefaultQOS,MaxJobs,MaxSubmit,MaxWall,GrpTRES,MaxTRES,MaxTRESPerNode"


@dataclass(frozen=True)
class SlurmOutput:
    config: str = ""
    partitions: str = ""
    shapes: str = ""
    nodes: str = ""
    """Unlike sinfo's shapes, these say what is reserved for the system."""
    associations: str = ""
    default_account: str = ""
    qos: str = ""
    queue: str = ""
    """How many jobs the user has, with their QOS, account and partitions."""


def parse_config(output: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", output))


def read_slurm_output(adapter: Slurm, own_jobs: Collection[str] = ()) -> SlurmOutput:
    """Jobs with one of the names in `own_jobs` are not counted."""
    adapter.require()
    settings, user = adapter.settings, user_name()

    def ask(program: Sequence[str], *arguments: str) -> str:
        return adapter.call(slurm_command(program, arguments), attempts=2)

    def ask_if_possible(program: Sequence[str], *arguments: str) -> str:
        try:
            return adapter.call(slurm_command(program, arguments), timeout=20)
        except IbstackError:
            return ""

    with ThreadPoolExecutor() as pool:
        show = (settings.control_command, "--all", "--oneliner", "show")
        partitions, nodes = pool.submit(ask, *show, "partition"), pool.submit(ask_if_possible, *show, "node")
        shapes = pool.submit(
            ask_if_possible, settings.info_command, "--all", "--noheader", "--exact", f"--format={_NODE_FORMAT}"
        )
        config = ask(settings.control_command, "show", "config")
        answers, values = (
            SlurmOutput(config, partitions.result(), shapes.result(), nodes.result()),
            parse_config(config),
        )
        if not re.search("limits|safe", values.get("AccountingStorageEnforce", "")):
            return answers
        # One database serves all of a site's clusters.
        mine = (f"user={user}", *(f"cluster={name}" for name in [values.get("ClusterName")] if name))
        listing = (settings.accounting_command, "--parsable2", "show")
        associations, default_account, qos, queue = pool.map(
            lambda question: ask_if_possible(*question),
            [
                (*listing, "assoc", *mine, f"format={_ASSOCIATION_FIELDS}"),
                (*listing, "assoc", *mine, "onlydefaults", "format=Account,Cluster"),
                (*listing, "qos"),
                (settings.queue_command, "--noheader", "--all", "--array", f"--user={user}", "--format=%q|%a|%P|%j"),
            ],
        )
    jobs = (line.split("|", 3) for line in queue.splitlines() if line.count("|") >= 3)
    alike = Counter("|".join(terms) for *terms, name in jobs if name not in own_jobs)
    queue = "".join(f"{count}|{terms}\n" for terms, count in alike.items())
    return replace(answers, associations=associations, default_account=default_account, qos=qos, queue=queue)
