"""The emulated guest, which has a Soft-RoCE device and a small Slurm cluster of its own."""

import compileall
import io
import itertools
import json
import os
import shlex
import subprocess
import tempfile
import time
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from py_compile import PycInvalidationMode

import psutil
import pytest

from ibstack.host.images.sif import Sif
from ibstack.host.runtime_archive import make_archive
from tests.lab import cluster
from tests.lab.accounts import ALICE, PATH, TOOLS, checkout_variables, finish, home

SCRIPT = Path(__file__).with_name("rdma-guest.sh")
# For a module whose tests use the guest. One guest works at a time, and a run that is submitted there takes many minutes.
GUEST_MARKS = [pytest.mark.heavy, pytest.mark.xdist_group("guest"), pytest.mark.timeout(3600)]
# The guest's clock runs on while it waits for a core. If it got only a share of one, Dask's periodic work would fill that.
_NICENESS = -10
_SERVER = """
exec 3<> <(:)
for ((n = 0; ; n++)); do
    until [ -e /io/$n.sh ]; do read -r -t 0.3 -u 3; done
    bash /io/$n.sh >/io/$n.out 2>/io/$n.err 3>&-
    echo $? >/io/part; mv /io/part /io/$n.status
done
"""


@contextmanager
def running_guest(image, before="", folder="/work-here", *, cpus=1, through_fuse=False):
    """`before` is shell that root runs first. The user works in `folder`.

    The guest's kernel mounts the image, which then runs as a sandbox. With `through_fuse` it runs as a SIF file, and each
    container unpacks what it reads anew, which is slow under emulation.
    """
    if not through_fuse:
        offset = Sif.open(Path(image)).file_system.offset
        before = f"mkdir /image; mount -t squashfs -o loop,ro,offset={offset} {image} /image\n{before}"
        image = "/image"
    with tempfile.TemporaryDirectory(prefix="ibstack-guest-", dir="/var/tmp") as name:
        files = Path(name)
        files.chmod(0o755)
        (files / "io").mkdir()
        (files / "server.sh").write_text(_SERVER)
        _compile_runtime(files / "runtime")
        variables = {"GUEST_DIR": name, "GUEST_KERNEL_DIR": str(TOOLS / "guest")}
        variables |= {"GUEST_SECONDS": "7200", "GUEST_MIB": "6144", "GUEST_CPUS": str(cpus)}
        command = ["nice", f"--adjustment={_NICENESS}", SCRIPT, files / "server.sh"]
        with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as machine:
            with suppress(OSError):  # Where Linux shares the cores between sessions, this is what counts.
                Path(f"/proc/{machine.pid}/autogroup").write_text(str(_NICENESS))
            guest = Guest(machine, files, image, folder)
            try:
                guest.as_root(f"""
                    {before}
                    mkdir -p {folder}; chown {ALICE} {folder}
                    echo 'image: {image}' >{folder}/ibstack.yaml
                """)
                yield guest
            finally:
                guest.switch_off()


def _compile_runtime(folder):
    """The checkout's ibstack, with byte code that would take the guest a long time to make."""
    zipfile.ZipFile(io.BytesIO(make_archive())).extractall(folder)
    compileall.compile_dir(folder, quiet=1, invalidation_mode=PycInvalidationMode.UNCHECKED_HASH)


class Guest:
    """Runs one command at a time, handed over as a file."""

    def __init__(self, machine, files, image, folder):
        self.machine, self.files, self.image, self.folder = machine, files, image, folder
        self._numbers = itertools.count()
        self._has_slurm = False

    def switch_off(self):
        """Ends QEMU itself, since the guest may be stuck in a command. Nothing in it needs saving."""
        if self.machine.poll() is None:
            for process in psutil.Process(self.machine.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
        self.machine.wait(60)

    def send(self, script):
        stem = self.files / "io" / str(next(self._numbers))
        settings = f"export PATH={PATH} CLUSTER_DIR=/lab NODES=3 ADDRESS=198.18.0.1; set -e\n"
        stem.with_suffix(".part").write_text(settings + script)
        stem.with_suffix(".part").rename(stem.with_suffix(".sh"))
        return stem

    def as_root(self, script, check=True):
        stem = self.send(script)
        while not stem.with_suffix(".status").exists():
            assert self.machine.poll() is None, (self.files / "console.log").read_text()
            time.sleep(0.2)
        status, output, errors = (stem.with_suffix(s).read_text(errors="replace") for s in (".status", ".out", ".err"))
        return finish(subprocess.CompletedProcess(script, int(status), output, errors), check)

    def python(self, *arguments, options=(), check=True):
        """The image's Python on the checkout's ibstack, as an ordinary user. It needs no Slurm. `options` are Apptainer's."""
        runtime = self.files / "runtime"
        user = ["setpriv", f"--reuid={ALICE}", f"--regid={ALICE}", "--init-groups", "env", f"HOME={home(ALICE)}"]
        container = ["apptainer", "exec", "--bind", runtime, *options, self.image, "env", f"PYTHONPATH={runtime}"]
        command = shlex.join(map(str, [*user, "timeout", "800", *container, "python", *arguments]))
        return self.as_root(f"cd {self.folder}\n{command}", check)

    def start_slurm(self, **settings):
        """`settings` are the variables of slurm-cluster.sh."""
        if not self._has_slurm:
            command = ["env", *(f"{name}={value}" for name, value in settings.items()), str(cluster.SCRIPT), "up"]
            self.as_root(f"cd {self.folder}; {shlex.join(command)}")
            self._has_slurm = True

    def run(self, *words, check=True, before=""):
        """As an ordinary user on the guest's login node. `before` is shell that root runs first."""
        self.start_slurm()
        variables = checkout_variables() | {"IBSTACK_HOME": f"{self.folder}/home"}
        login = [cluster.SCRIPT, "login", ALICE, "env", *(f"{k}={v}" for k, v in variables.items())]
        command = shlex.join(map(str, [*login, "timeout", "1500", *words]))
        logs = "{ status=$?; tail -n 15 home/runs/*/logs/* >&2; exit $status; }" if check else "exit"
        return self.as_root(f"cd {self.folder}\n{before}\n{command} || {logs}", check)

    def ibstack_json(self, *words, **options):
        return json.loads(self.run("ibstack", *words, "--json", **options).stdout)

    def packets(self):
        return int(self.as_root("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").stdout)
