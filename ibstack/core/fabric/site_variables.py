"""What a site tells UCX about its fabric, such as a partition key or a service level. No run could work that out."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ibstack.core.files import read_line
from ibstack.core.variables import UCX_FABRIC

# slurm/container.sh puts the text of the host's files here, since an image has files of its own.
_HOST_FILES = "IBSTACK_UCX_CONF"
_CONDITIONS = ("CPU vendor", "CPU model", "Product name")


def site_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """The fabric's variables from ucx.conf and from the shell. The shell wins, as it does in UCX."""
    text = environment.get(_HOST_FILES)
    if text is None:
        folders = filter(None, ("/etc/ucx", environment.get("HOME"), environment.get("UCX_CONFIG_DIR")))
        text = "\n[]\n".join(read_line(Path(folder, "ucx.conf")) for folder in folders)
    found = parse_ucx_conf(text) | dict(environment)
    return {name: value for name, value in sorted(found.items()) if re.fullmatch(UCX_FABRIC, name)}


def parse_ucx_conf(text: str) -> dict[str, str]:
    """Leaves out the sections that are meant only for some CPU or machine."""
    found, is_conditional = {}, False
    for line in text.splitlines():
        if line.lstrip().startswith("["):
            is_conditional = False
        elif setting := re.match(r"\s*(\w[\w ]*?)\s*[=:]\s*(.*?)\s*(\s;.*)?$", line):
            is_conditional = is_conditional or setting[1] in _CONDITIONS
            if not is_conditional:
                found[setting[1]] = setting[2]
    return found
