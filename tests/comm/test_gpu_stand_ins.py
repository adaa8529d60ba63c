"""The stand-in for RMM against the real one, and scripts/gpu-check on the stand-ins."""

import ast
import os
import subprocess
import sys

import pytest

from tests.lab import accounts, gpus

CHECK = accounts.REPOSITORY / "scripts/gpu-check"
_OUR_NAMES = """
import inspect, rmm
classes = {name: item for name, item in (vars(rmm.mr) | {"DeviceBuffer": rmm.DeviceBuffer}).items() if inspect.isclass(item)}
members = {f"{name}.{member}": getattr(item, member) for name, item in classes.items() for member in dir(item)}
members = {name: item for name, item in members.items() if inspect.isfunction(item) or isinstance(item, property)}
members |= {name: item for name, item in (vars(rmm.mr) | {"reinitialize": rmm.reinitialize}).items()}
print({name: list(inspect.signature(item).parameters) if inspect.isfunction(item) else [] for name, item in members.items()})
"""


def real_parameters():
    """From RMM's type stubs, since its compiled functions have no signatures."""
    package, found = gpus.REAL_PACKAGES / "rmm", {}
    for file in (package / "rmm.py", *package.rglob("*.pyi")):
        for top in ast.parse(file.read_text()).body:
            members = [(f"{top.name}.", member) for member in top.body] if isinstance(top, ast.ClassDef) else []
            for prefix, node in [("", top), *members]:
                if isinstance(node, ast.FunctionDef):
                    found[prefix + node.name] = [argument.arg for argument in node.args.args + node.args.kwonlyargs]
                elif isinstance(node, ast.ClassDef):
                    found[node.name] = []
                elif prefix and isinstance(node, ast.AnnAssign):
                    found[prefix + node.target.id] = []
    return found


def test_each_name_and_signature_of_the_stand_in_is_the_real_rmms():
    ours = ast.literal_eval(subprocess.check_output([sys.executable, "-c", _OUR_NAMES], cwd=gpus.STAND_INS, text=True))
    real = real_parameters()
    assert {"DeviceBuffer.to_device", "PoolMemoryResource.__init__", "reinitialize"} <= ours.keys()
    for name, parameters in ours.items():
        theirs = real[name.replace(name.partition(".")[0], "UpstreamResourceAdaptor") if "upstream" in name else name]
        assert parameters == theirs[: len(parameters)], name


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="this machine has a GPU")
def test_the_gpu_check_fails_with_no_gpu():
    result = subprocess.run([sys.executable, CHECK], capture_output=True, text=True)
    assert (result.returncode, "no GPU" in result.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_gpu_check_passes_on_stand_ins(tmp_path):
    accounts.require("unshare", "ip")
    subprocess.run([CHECK, "--prepare", "--folder", tmp_path], check=True)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 64 * 2**20
    # ucx:// listens on every address.
    alone = ["unshare", "--net", "--mount", "sh", "-c", 'mount -t sysfs none /sys; ip link set lo up; exec "$@"', "sh"]
    result = subprocess.run([*alone, CHECK, "--stand-ins", "--folder", tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert sum(row[2:3] == ["ok"] for row in rows) == 4 * 6
    assert [row[0] for row in rows if row[1:2] == ["move"] and "GPU" in row] == ["tls-ucx", "ucx"]
