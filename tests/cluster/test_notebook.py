"""The example notebook in a real Jupyter, whose kernel starts with no run."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.lab.accounts import REPOSITORY

pytestmark = pytest.mark.slow

MORE_CELLS = [
    "import ibstack, os\nos.environ['DATA_PATH'] = 'tides'\n"
    "run = ibstack.Cluster(name='kept', workers=1, time='10m', pass_env=['DATA_PATH'])\nprint(run.wait().state)",
    "run.scale(2)\nprint('scaled to', run.wait().workers)",
    "with Client(run) as other:\n    print('got', other.submit(os.getenv, 'DATA_PATH').result())",
    "run.close()",
    # Only Slurm's own command can end a run that is still queued.
    "held = ibstack.Cluster(scheduler={'options': ['--hold']})\nprint(held.status().reason)\nheld.stop()",
    "try:\n    ibstack.Cluster(partition='nowhere')\nexcept ibstack.InputError as error:\n    print(error.message)",
    "print('door', oct(os.stat(os.path.dirname(os.environ['IBSTACK_RELAY'])).st_mode)[-3:], os.environ['IBSTACK_RELAY'])",
]


def test_cells_submit_scale_and_stop(alice, lab):
    notebook = json.loads((REPOSITORY / "examples/notebook.ipynb").read_text())
    blank = notebook["cells"][1]
    notebook["cells"] += [blank | {"id": f"more-{n}", "source": source} for n, source in enumerate(MORE_CELLS)]
    alice.write("given.ipynb", json.dumps(notebook))
    alice.write("dask.yaml", "distributed: {dashboard: {link: '{HUB}proxy/{port}/status'}}")
    variables = {
        "JUPYTER_DATA_DIR": alice.folder / "jupyter",
        "DASK_CONFIG": alice.folder / "dask.yaml",
        "HUB": "/user/a/",
    }
    alice.ibstack("exec", "--install-kernel", env=variables)
    execute = Path(sys.executable).with_name("jupyter-execute")
    alice.run(execute, "--output=tour.ipynb", "given.ipynb", env=variables, timeout=400)

    cells = json.loads((alice.folder / "tour.ipynb").read_text())["cells"]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    printed = "".join("".join(output.get("text", ())) for output in outputs if output.get("name") == "stdout")
    assert [output["text"] for output in outputs if output.get("name") == "stderr"] == []
    assert "SLURMCluster" in "".join(outputs[0]["data"]["text/html"])
    assert re.search(r"(?m)^/user/a/proxy/\d+/[0-9a-f]{32}/status$", printed)
    for words in ("Sum: 8000000", "4 of 4", "scaled to 2", "got tides", "on hold", "no partition nowhere", "door 700"):
        assert words in printed
    assert not cells[-4]["outputs"]
    assert lab.jobs() == []
    assert not Path(printed.split()[-1]).parent.exists()
