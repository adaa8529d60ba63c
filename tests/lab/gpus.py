"""Runs GPU code where there is no GPU.

The files in no_gpu/ stand in for the driver, NVML, the CUDA runtime and RMM. Everything above them is real: CuPy but
for its kernels, cuda.core, pynvml, dask-cuda, Dask's serialisers and nannies, distributed-ucxx, and UCX with its CUDA
transports. Nothing that passes on them has run on a GPU.
"""

import json
import shutil
import subprocess
from dataclasses import asdict, replace
from pathlib import Path

from ibstack.core.manifest import MANIFEST_LABEL, Manifest
from tests.lab import accounts
from tests.lab.cluster import eventually

STAND_INS = Path(__file__).with_name("no_gpu")
REAL_PACKAGES = accounts.TOOLS / "gpu"
_DRIVER = {"libnvidia-ml.so.1": "nvml.c", "libcuda.so.1": "cuda.c"}
# For a client's code: what the stand-in driver has counted in the calling process.
COUNTED = """
def counted(name):
    import ctypes
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"stand_in_{name}").value
"""


def make_stand_ins(folder):
    """Returns the variables under which a process has the real packages and the stand-ins."""
    if not REAL_PACKAGES.is_dir() or not shutil.which("gcc"):
        accounts.unavailable("dask-cuda or gcc is not installed; scripts/test installs them")
    shutil.copytree(STAND_INS, folder, dirs_exist_ok=True)
    return {"PYTHONPATH": f"{folder}:{REAL_PACKAGES}"} | make_driver(folder)


def make_driver(folder):
    for library, source in _DRIVER.items():
        options = ["-shared", "-fPIC", "-O2", f"-Wl,-soname,{library},-Bsymbolic"]
        subprocess.run(["gcc", *options, "-o", folder / library, STAND_INS / source], check=True, capture_output=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def binds_into_image(folder):
    """Puts a folder of `make_stand_ins` where the image's Python finds it with no variables; NVML comes last."""
    (folder / "no-gpu.pth").write_text(f"{folder}\n{REAL_PACKAGES}\n")
    path_file = f"{folder}/no-gpu.pth:/opt/ibstack/lib/python3.12/site-packages/no-gpu.pth"
    return [str(folder), str(REAL_PACKAGES), path_file, driver_bind(folder, "libcuda.so.1"), driver_bind(folder)]


def driver_bind(folder, library="libnvidia-ml.so.1"):
    return f"{folder}/{library}:/.singularity.d/libs/{library}"


def label_as_cuda(image, folder, gpu_options):
    """A copy of the CPU image that says it is cuda12. Returns it, and the bind that tells its inside the same."""

    def sif(*words):
        return subprocess.check_output(["apptainer", "sif", *map(str, words)], env={"PATH": accounts.PATH})

    copy = Path(shutil.copy(image, folder / "cuda.sif"))
    number = next(line.split()[0] for line in sif("list", copy).decode().splitlines() if "JSON.Generic" in line)
    metadata = sif("dump", number, copy)
    old = json.loads(metadata)["data"]["attributes"]["labels"][MANIFEST_LABEL]
    manifest = replace(Manifest.from_label(old), flavour="cuda12", gpu_options=gpu_options, packages={})
    # In place and at its old length, so that the file's table of contents stays true.
    changed = metadata.replace(old.encode(), manifest.to_label().encode()).ljust(len(metadata))
    with copy.open("r+b") as file:
        file.seek(file.read(2**20).index(metadata))
        file.write(changed)
    assert len(changed) == len(metadata)
    (folder / "manifest.json").write_text(json.dumps(asdict(manifest)))
    return copy, f"{folder}/manifest.json:/opt/ibstack/manifest.json"


def cuda_image(folder, *options):
    """Built as a user would. With IBSTACK_TEST_IMAGE, a file that is there already is taken as it is."""
    image = folder / f"{'-'.join(option.strip('-').rpartition('/')[2] for option in options)}.sif"
    if not (accounts.READY_IMAGE and image.exists()):
        shutil.chown(folder, accounts.ALICE)
        variables = {"IBSTACK_HOME": str(folder / "home")}
        accounts.as_user(accounts.ALICE, "ibstack", "build", *options, "--output", image, env=variables, timeout=1800)
    return image


def run_client(user, code, env=None):
    """An unchanged script, which has `client` and gives its result to answer()."""
    script = user.write("client.py", code)
    prelude = "import json, os, time, distributed\nclient = distributed.Client()\n"
    script.write_text(prelude + COUNTED + "answer = lambda value: print(json.dumps(value))\n" + script.read_text())
    return json.loads(user.ibstack("exec", "--", "python", "client.py", env=env).stdout.splitlines()[0])


def gpu_workers(user, count):
    def listed():
        workers = [worker for node in user.status()["nodes"] for worker in node["gpu_workers"]]
        return workers if len(workers) == count else None

    return eventually(listed)
