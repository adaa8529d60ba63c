"""Which variables must not pass from one environment into another. Bash reads these patterns too."""

import re
from collections.abc import Mapping

INTO_CONTAINER = "(APPTAINER|SINGULARITY)ENV_.*"
"""Apptainer would set these in the container, even with --cleanenv."""
INTO_SLURM = f"(SBATCH|SQUEUE|SCANCEL|SINFO|SCONTROL|SRUN|SLURM).+|{INTO_CONTAINER}"
"""These would add options and filters in silence, or carry an enclosing job's shape into a new one."""
FROM_JOB_INTO_SLURM = f"{INTO_SLURM}|CUDA_VISIBLE_DEVICES|SHELLOPTS|BASHOPTS"
"""Slurm sets the GPUs' variable for jobs that have some, and leaves it alone in others."""
SLURM_NEEDS = "SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT|SBATCH_WCKEY"
FROM_HOST_SOFTWARE = (
    "_.*|(LD|UCX|BASH|LMOD|CONDA|APPTAINER|SINGULARITY|MODULE).*|PYTHON(HOME|USERBASE)|.*PATH|(OLD)?PWD|SHLVL"
)
"""What `module load` sets for the host's programs, and what only the run may decide."""


def without(variables: Mapping[str, str], unwanted: str) -> dict[str, str]:
    return {k: v for k, v in variables.items() if re.fullmatch(SLURM_NEEDS, k) or not re.fullmatch(unwanted, k)}
