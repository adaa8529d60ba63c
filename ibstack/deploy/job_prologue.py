"""The bash that gives a job what its shebang and its --chdir, --output and --error would have given it."""

import os
import re
import shlex
from collections.abc import Mapping

_AS_A_LOGIN_SHELL = (
    "source /etc/profile",
    'for file in ~/.bash_profile ~/.bash_login ~/.profile; do if [ -r "$file" ]; then source "$file"; break; fi; done',
)
# Each dask-jobqueue job is a job of its own, so %A has to differ between the tasks of ibstack's array.
_NUMBERS = {"A": "SLURM_JOB_ID", "J": "SLURM_JOB_ID", "j": "SLURM_JOB_ID", "a": "SLURM_ARRAY_TASK_ID"}
_TEXTS = {"%": "%", "N": '"$SLURMD_NODENAME"', "n": "0", "s": "batch", "t": "0", "u": '"$(id -un)"'}


def bash_flags(shebang: str) -> set[str] | None:
    """The letters of its options. None if it is neither bash nor sh, or has options that are no letters."""
    found = re.fullmatch(r"(#! ?\S*(/env +(-S +)?|/)(ba)?sh((\s+-[a-z]+)*))?", shebang.replace("--login", "-l").strip())
    return set(re.findall("[a-z]", found[5] or "")) if found else None


def opening_lines(flags: set[str], directives: Mapping[str, str]) -> list[str]:
    lines = [] if "e" in flags else ["trap - ERR  # As in dask-jobqueue, a line that fails stops nothing."]
    if folder := directives.get("--chdir"):
        lines.append(f"cd {shlex.quote(os.path.abspath(folder))} || exit 1")
    lines += _copies_of_output(directives)
    if "l" in flags:
        lines += _AS_A_LOGIN_SHELL
    return lines


def _copies_of_output(directives: Mapping[str, str]) -> list[str]:
    """Copies, since `ibstack logs` and the reasons for a failure need the run's own log."""
    output, error = directives.get("--output"), directives.get("--error")
    name = directives.get("--job-name", "dask-worker")
    if output and error in (None, output):
        return [f"exec > {_tee(output, name)} 2>&1"]
    lines = [f"exec 2> {_tee(error, name)}"] if error else []
    return [*lines, f"exec > {_tee(output, name)}"] if output else lines


def _tee(pattern: str, job_name: str) -> str:
    # It outlasts scancel's signal, for the job's last lines. In the background, a bare `wait` does not wait for it.
    return f">( (trap '' TERM; exec tee -a -- {_file_name(pattern, job_name)}) <&0 &)"


def _file_name(pattern: str, job_name: str) -> str:
    """One of sbatch's filename patterns, as a word of bash."""
    parts = []
    for found in re.finditer(r"(?s)%(\d*)([AaJjNnstux%])|%?[^%]*", pattern):
        width, letter = found.groups()
        if letter in _NUMBERS:
            parts.append(f'"$(printf %0{min(int(width or 1), 10)}d "${{{_NUMBERS[letter]}:-0}}")"')
        elif letter:
            parts.append(_TEXTS.get(letter) or shlex.quote(job_name))
        elif found[0]:
            parts.append(shlex.quote(found[0]))
    return "".join(parts)
