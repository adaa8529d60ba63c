"""A kernel specification with which any Jupyter on this host starts its kernel in a run's image."""

import os
import sys
from pathlib import Path

from ibstack.core.files import write_json
from ibstack.core.settings.value_types import NAME


def install_kernel(run: str | None) -> Path:
    """Without a name, each start of the kernel takes the run that is live then, if there is one."""
    name = run and NAME.read(Path(run).name)
    data = os.environ.get("JUPYTER_DATA_DIR") or Path(
        os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "jupyter"
    )
    file = Path(data, "kernels", f"ibstack-{name.lower()}" if name else "ibstack", "kernel.json")
    kernel = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    specification = {
        "argv": [sys.executable, "-m", "ibstack", "exec", *(["--run", run] if run else []), "--", *kernel],
        "display_name": f"ibstack ({name})" if name else "ibstack",
        "language": "python",
        # Jupyter's child is Apptainer; a message goes straight to the kernel.
        "interrupt_mode": "message",
        # A JupyterHub's server has loaded no modules.
        "env": {key: os.environ[key] for key in ("PATH", "IBSTACK_HOME", "SLURM_CONF") if key in os.environ},
    }
    file.parent.mkdir(parents=True, exist_ok=True)
    write_json(file, specification, 0o644)
    return file
