"""Reads a build's output: its steps while it runs, and the lines that matter when it fails."""

import re
from collections.abc import Sequence

_STEP = "ibstack-step: "
_APPTAINER_STEPS = {"Running testscript": "Testing the image", "Creating SIF file": "Packing the image"}
_NOISE = re.compile(
    r"\s*(INFO:|I: |\+ |Get:|Hit:|Ign:|Collecting |Downloading |Using cached |Requirement already|$)"
    r"|FATAL: .*(while running engine|failed to execute %test|exit status \d+$)"
)
_TROUBLE = re.compile(r"(?i)\b(error|fatal|critical|traceback)\b|^E: |^Err:")
_HINTS = (
    ("No space left|quota exceeded", "set APPTAINER_TMPDIR to a local folder with a few GB free."),
    ("Cannot find command 'git'", "add --apt git."),
    (r"command '\S*(gcc|cc|g\+\+)' failed: No such|Unknown compiler", "add --apt build-essential."),
    ("setuptools.scm was unable", "the project is copied without .git: build a wheel, and give it to --pip."),
    (
        "(?i)name resolution|could not resolve host|no such host|certificate verify|connection refused|ProxyError",
        "a download failed: set https_proxy, SSL_CERT_FILE, or your pip and conda mirrors.",
    ),
    (
        "does not exist .perhaps a typo",
        "check the name and version. --loosen takes the newest that fits where a pin cannot be had.",
    ),
    (
        "ResolutionImpossible|conflicting dependencies|conflicts with any installable",
        "ibstack holds Python, Dask and UCX in place. Add --loosen, or choose others with --python and --dask.",
    ),
    ("Unable to locate package", "check the name and version."),
    (
        "No matching distribution|Could not solve|metadata-generation-failed|Failed (to build|building)|did not run successfully",
        "check the name and version. --loosen takes the newest that fits where a pin cannot be had.",
    ),
    ("ERROR: ibstack does not fit Dask", "choose an earlier release with --dask, or upgrade ibstack."),
    ("ERROR: (UCX|two stacks|the mlx5|a package has|.* does not import|Dask cannot)", "leave out what you added last."),
)


def step_in(line: str) -> str | None:
    if line.startswith(_STEP):
        return line[len(_STEP) :].strip()
    return next((words for sign, words in _APPTAINER_STEPS.items() if sign in line), None)


def lines_that_matter(lines: Sequence[str], most: int = 24) -> str:
    """The failed step's output, from its first error on. Apptainer's last lines say only that something failed."""
    said = [line.rstrip()[:300] for line in lines if not _NOISE.match(line)] or [line.rstrip() for line in lines[-3:]]
    first = next((index for index, line in enumerate(said) if _TROUBLE.search(line)), max(len(said) - 8, 0))
    said = said[first:]
    return "\n".join(said if len(said) <= most else [*said[: most // 3], "...", *said[most // 3 - most :]])


def hint_for(lines: Sequence[str]) -> str:
    text = "".join(lines)
    return next((hint for sign, hint in _HINTS if re.search(sign, text)), "")
