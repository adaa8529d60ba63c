"""Which variables must not pass from one environment into another. Bash reads these patterns too."""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

INTO_CONTAINER = "(APPTAINER|SINGULARITY)ENV_.*"
"""Apptainer would set these in the container, even with --cleanenv."""
INTO_SLURM = f"(SBATCH|SQUEUE|SCANCEL|SINFO|SCONTROL|SRUN|SLURM).+|{INTO_CONTAINER}"
"""These would add options and filters in silence, or carry an enclosing job's shape into a new one."""
FROM_JOB_INTO_SLURM = f"{INTO_SLURM}|CUDA_VISIBLE_DEVICES|SHELLOPTS|BASHOPTS"
"""Slurm sets the GPUs' variable for jobs that have some, and leaves it alone in others."""
SLURM_NEEDS = "SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT|SBATCH_WCKEY"
_OF_HOST_SOFTWARE = (
    "_.*|(LD|BASH|MAMBA|PIXI)_.*|(UCX|LMOD|CONDA|VIRTUAL_ENV|APPTAINER|SINGULARITY).*|MODULE(S|PATH|_VERSION|RCFILE).*"
    "|LOADEDMODULES|PYTHON(HOME|USERBASE)|(OLD)?PWD|SHLVL"
)
FROM_PROLOGUE = f"{_OF_HOST_SOFTWARE}|.*PATH"
"""What `module load` and activation set for the host's programs, and what only the run may decide."""
FROM_SHELL = f"{FROM_PROLOGUE}|(DASK_|PYTHON|LC_).*|LANG|HOME|(SHELL|BASH)OPTS"
"""A shell's settings for Dask and Python were not made for the run, and the image has one locale."""
NEVER_PASSED = f"{_OF_HOST_SOFTWARE}|(PYTHON)?PATH|DASK_SCHEDULER_ADDRESS|IBSTACK_RUN"
"""Not even where pass_env names them."""


def without(variables: Mapping[str, str], unwanted: str) -> dict[str, str]:
    return {k: v for k, v in variables.items() if re.fullmatch(SLURM_NEEDS, k) or not re.fullmatch(unwanted, k)}


def of_shell(variables: Mapping[str, str]) -> dict[str, str]:
    """What a client's command sees. Activation, as of PROJ_DATA, points into an environment that may not be there."""
    prefix = variables.get("CONDA_PREFIX")
    return {k: v for k, v in without(variables, FROM_SHELL).items() if not (prefix and v.startswith(f"{prefix}/"))}


def matching(variables: Mapping[str, str], patterns: Collection[str]) -> dict[str, str]:
    return {k: v for k, v in without(variables, NEVER_PASSED).items() if any(fnmatchcase(k, p) for p in patterns)}
