"""The one rule for variables, which is sbatch's: a role has those of the shell that started it.

The exceptions are the variables that are not the shell's to pass on. Each has an owner, and stays behind where it
would leave that owner's reach.
"""

import re
from collections.abc import Collection, Mapping
from enum import Enum
from fnmatch import fnmatchcase

THREAD_COUNTS = tuple(f"{pool}_NUM_THREADS" for pool in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA", "BLIS"))
"""A job forgets the shell's before its prologue: they were meant for a whole node, not for each of its workers."""

SLURM_NEEDS = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SBATCH_WCKEY")
"""Slurm's commands cannot do without these, so they always pass."""

UCX_FABRIC = (
    r"UCX_(IB|(RC|DC|UD)(_MLX5|_VERBS)?)_(ADDR_TYPE|AR_ENABLE|FLID_ROUTE|GID_INDEX|HOP_LIMIT|IS_GLOBAL|LID_PATH_BITS"
    r"|PATH_MTU|PKEY|REVERSE_SL|ROCE_\w+|SL|SUBNET_PREFIX|TRAFFIC_CLASS)"
)
"""The UCX variables that describe a site's fabric, which a run cannot work out for itself."""

SET_ASIDE = "IBSTACK_SHELL_"
"""Leads the name of a shell's variable on its way through job scripts that have one of the same name."""


class Owner(Enum):
    """The values are patterns of names, as a shell would write them."""

    RUN = (
        "APPTAINERENV_*",
        "SINGULARITYENV_*",
        "DASK_DISTRIBUTED__CLIENT__SECURITY_LOADER",
        "DASK_INTERNAL_INHERIT_CONFIG",
        "DASK_SCHEDULER_ADDRESS",
        "IBSTACK_CLIENT_*",
        "IBSTACK_HINTS",
        "IBSTACK_JOINED",
        "IBSTACK_RELAY",
        "IBSTACK_RUN",
        "IBSTACK_SPARE_UCX",
        "IBSTACK_UCX_FOLDER",
    )
    """They would reach into the container, or lead the new run's roles to an earlier run."""

    SLURM = (
        "SBATCH?*",
        "SCANCEL?*",
        "SCONTROL?*",
        "SINFO?*",
        "SLURM?*",
        "SQUEUE?*",
        "SRUN?*",
        "CUDA_VISIBLE_DEVICES",
        "BASHOPTS",
        "SHELLOPTS",
    )
    """They would add options to Slurm's commands in silence, or carry an enclosing job's shape into a new one."""

    NODE = ("UCX*", "HOSTNAME", "BASHOPTS", "SHELLOPTS", "OLDPWD", "PWD", "SHLVL", "_")
    """Each node has its own."""

    HOST_SOFTWARE = (
        "PATH",
        "LD_*",
        "PYTHONHOME",
        "PYTHONNOUSERSITE",
        "PYTHONPATH",
        "PYTHONPYCACHEPREFIX",
        "PYTHONUSERBASE",
        "APPTAINER*",
        "SINGULARITY*",
        "BASH_*",
        "CONDA*",
        "MAMBA_*",
        "PIXI_*",
        "VIRTUAL_ENV*",
        "LMOD*",
        "LOADEDMODULES",
        "MODULEPATH*",
        "MODULERCFILE",
        "MODULES*",
        "MODULE_VERSION*",
        "_*",
    )
    """They lead to the host's programs and libraries, which an image lacks or must not load."""

    LOCALE = ("LANG", "LANGUAGE", "LC_*")
    """An image has only its own."""


NEVER_PASSED = (Owner.RUN, Owner.NODE, Owner.HOST_SOFTWARE)
"""Not even where pass_env names them."""


def pattern_of(*owners: Owner) -> str:
    """A regular expression for their names, which bash reads too."""
    names = (name for owner in owners for name in owner.value)
    return "|".join(name.replace("?", ".").replace("*", ".*") for name in names)


def is_owned(name: str, *owners: Owner) -> bool:
    if name in SLURM_NEEDS or re.fullmatch(UCX_FABRIC, name):
        return False
    return re.fullmatch(pattern_of(*owners), name) is not None


def without(variables: Mapping[str, str], *owners: Owner) -> dict[str, str]:
    kept = {name: value for name, value in variables.items() if not is_owned(name, *owners)}
    if Owner.HOST_SOFTWARE in owners and (prefix := variables.get("CONDA_PREFIX")):
        # Activation sets variables such as PROJ_DATA, which point into the host's environment.
        return {name: value for name, value in kept.items() if not value.startswith(f"{prefix}/")}
    return kept


def matching(variables: Mapping[str, str], patterns: Collection[str]) -> dict[str, str]:
    """Those that pass_env names."""
    named = (name for name in variables if any(fnmatchcase(name, pattern) for pattern in patterns))
    return {name: variables[name] for name in named if not is_owned(name, *NEVER_PASSED)}
