"""A site's facts in one file, for a bug report. Only listed fields go in, so that no key or other user's name can."""

import json
import os
import platform
import re
import resource
from dataclasses import dataclass, field, replace
from pathlib import Path

from ibstack._version import __version__
from ibstack.core.errors import InputError
from ibstack.core.fabric.checks import Check
from ibstack.core.fabric.ports import SYSFS
from ibstack.core.files import NETWORK_FILE_SYSTEMS, as_text, read_line
from ibstack.core.records import decode
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm.site import Site
from ibstack.host.slurm.adapter import Slurm
from ibstack.host.slurm.raw_output import SlurmOutput, parse_config, read_slurm_output
from ibstack.host.slurm.sbatch_trial import refine_by_trials
from ibstack.host.slurm.site_reader import parse_records, parse_table, site_of

BUNDLE_FORMAT = 1
_CONFIG = (
    "AccountingStorage(Enforce|Type|TRES)|(CliFilter|JobSubmit)Plugins|ClusterName|(Def|Max)MemPer(CPU|Node)|GresTypes|"
    "EnforcePartLimits|KillWait|MaxArraySize|MaxJobCount|MinJobAge|Preempt(Mode|Type)|PrivateData|ProctrackType|"
    "PropagateResourceLimits(Except)?|SchedulerParameters|SelectType(Parameters)?|SLURM_VERSION|TaskPlugin|Constrain\\w+"
)
_PARTITION = (
    "PartitionName|Default|State|(Max|Default)Time|(Max|Min|Total)Nodes|MaxCPUsPerNode|(Def|Max)MemPer(CPU|Node)|"
    "OverSubscribe|Exclusive(Topo|User)?|QoS|TotalCPUs|TRES|PreemptMode"
)
_NODE = (
    "NodeName|Arch|CPU(Tot|Efctv|SpecList)|Sockets|CoresPerSocket|ThreadsPerCore|CoreSpecCount|RealMemory|MemSpecLimit|"
    "Gres|AvailableFeatures|Partitions|CfgTRES"
)
_SYSFS = (
    *(f"class/infiniband/*/{name}" for name in ("node_type", "fw_ver", "hca_type", "device/local_cpulist")),
    *(f"class/infiniband/*/ports/*/{name}" for name in ("state", "rate", "link_layer", "sm_lid", "gid_attrs/ndevs/0")),
    *(f"module/{name}/version" for name in ("mlx5_core", "mlx_compat", "nvidia", "nvidia_peermem")),
)
_QUOTED_CHECKS = "Apptainer|RDMA.*|driver|interface|queue pairs|site's UCX settings|start|.*shuffle|transfer|kill|scale"
_MOUNT_OPTIONS = r"r[ow]|(no)?(ac|cto|lock|flock|sharecache)|(vers|lookupcache|ac\w+)=[\w.]+"
_LIMITS = {
    "locked memory": resource.RLIMIT_MEMLOCK,
    "open files": resource.RLIMIT_NOFILE,
    "processes": resource.RLIMIT_NPROC,
}


@dataclass(frozen=True)
class Bundle:
    site_bundle: int
    """Its format."""
    slurm: SlurmOutput
    routes: dict[str, str] = field(default_factory=dict)
    hidden_nodes: dict[str, list[int]] = field(default_factory=dict)
    """CPUs and memory by partition. These two are `sbatch --test-only`'s word, on the settings at the time."""
    versions: dict[str, str] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    sysfs: dict[str, str] = field(default_factory=dict)
    limits: dict[str, list[int]] = field(default_factory=dict)
    mounts: list[str] = field(default_factory=list)
    baseline: str = ""
    ratios: dict[str, float] = field(default_factory=dict)
    """These two are from `doctor --run`."""

    def site(self, spec: Spec) -> Site:
        site = site_of(self.slurm, spec.slurm.partition)
        if spec.slurm.cluster not in (None, site.name):
            raise InputError(
                f"the bundle is of cluster {site.name}, not {spec.slurm.cluster}.", "make one with --cluster."
            )
        sized = {
            name: replace(site.partitions[name], mean_cpus=cpus, mean_memory=memory)
            for name, (cpus, memory) in self.hidden_nodes.items()
        }
        return replace(site, partitions=site.partitions | sized, routes={} if spec.slurm.partition else self.routes)


def gather_bundle(spec: Spec, checks: list[Check]) -> Bundle:
    answers = read_slurm_output(adapter := Slurm(spec.slurm))
    site = refine_by_trials(adapter, spec, site_of(answers, spec.slurm.partition))
    versions = {"ibstack": __version__, "python": platform.python_version(), "linux": platform.release()}
    return Bundle(
        site_bundle=BUNDLE_FORMAT,
        slurm=_listed_fields(answers, site),
        routes=site.routes,
        hidden_nodes={p.name: [p.mean_cpus, p.mean_memory] for p in site.partitions.values() if not p.shapes},
        versions=versions | {"slurm": parse_config(answers.config).get("SLURM_VERSION", "")},
        checks=[check if _may_be_quoted(check) else Check(check.name, check.status, "") for check in checks],
        sysfs={str(path.relative_to(SYSFS)): read_line(path) for pattern in _SYSFS for path in SYSFS.glob(pattern)},
        limits={name: list(resource.getrlimit(limit)) for name, limit in _LIMITS.items()},
        mounts=_mounts(),
    )


def _may_be_quoted(check: Check) -> bool:
    """A path may be in somebody's home. A slash within a word, as in GiB/s, begins none."""
    return bool(re.fullmatch(_QUOTED_CHECKS, check.name)) and not re.search(r"(?<!\w)/", f"{check.detail} {check.hint}")


def _listed_fields(answers: SlurmOutput, site: Site) -> SlurmOutput:
    def records(output: str, fields: str) -> str:
        kept = parse_records(output, first := fields.partition("|")[0])
        pairs = (
            [(first, r[first]), *(p for p in r.items() if p[0] != first and re.fullmatch(fields, p[0]))] for r in kept
        )
        return "".join(" ".join(f"{key}={value}" for key, value in record) + "\n" for record in pairs)

    def table(output: str, names: set[str] | None = None) -> str:
        rows = [row for row in parse_table(output) if names is None or row["name"] in names]
        return (
            "".join("|".join(cells) + "\n" for cells in [map(str.title, rows[0]), *map(dict.values, rows)])
            if rows
            else ""
        )

    # A site may name a QOS after the person who has paid for it.
    usable = {name for row in parse_table(answers.associations) for name in row.get("qos", "").split(",")}
    return SlurmOutput(
        config="".join(f"{k} = {v}\n" for k, v in parse_config(answers.config).items() if re.fullmatch(_CONFIG, k)),
        partitions=records(answers.partitions, _PARTITION),
        shapes="".join(line for line in answers.shapes.splitlines(keepends=True) if line.count("|") >= 5),
        nodes=records(answers.nodes, _NODE),
        associations=table(answers.associations),
        default_account=table(answers.default_account),
        qos=table(answers.qos, usable | {partition.qos for partition in site.partitions.values()}),
        queue=answers.queue,
    )


def _mounts() -> list[str]:
    """The kinds of network file system, and which of them holds the home folder. Their paths could name people."""
    home, found = os.path.realpath(Path.home()) + "/", set()
    for _, point, kind, options, *_ in map(str.split, read_line(Path("/proc/self/mounts")).splitlines()):
        if re.fullmatch(NETWORK_FILE_SYSTEMS, kind):
            kept = ",".join(option for option in options.split(",") if re.fullmatch(_MOUNT_OPTIONS, option))
            holds_home = home.startswith(point.rstrip("/") + "/")
            found.add(f"{kind} {kept} (home)" if holds_home else f"{kind} {kept}")
    return sorted(found)


def read_bundle(path: Path) -> Bundle:
    hint = "give a file that `ibstack doctor --bundle FILE` has written."
    try:
        bundle = decode(Bundle, json.loads(as_text(path.read_bytes())))
        bundle.site(Spec())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.", hint) from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InputError(f"{path} is no bundle of a site, or is damaged.", hint) from None
    if bundle.site_bundle != BUNDLE_FORMAT:
        raise InputError(
            f"{path} has format {bundle.site_bundle}, and this ibstack reads {BUNDLE_FORMAT}.", "upgrade ibstack."
        )
    return bundle
