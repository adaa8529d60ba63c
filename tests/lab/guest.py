"""The emulated guest, which has a Soft-RoCE device and a small Slurm cluster of its own."""

import itertools
import json
import os
import shlex
import shutil
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.lab import cluster
from tests.lab.accounts import ALICE, PATH, TOOLS, checkout_variables, finish

SCRIPT = Path(__file__).with_name("rdma-guest.sh")
FOLDER = TOOLS / "guest"
_SERVER = """
exec 3<> <(:)
for ((n = 0; ; n++)); do
    until [ -e /io/$n.sh ]; do read -r -t 0.3 -u 3; done
    bash /io/$n.sh >/io/$n.out 2>/io/$n.err 3>&-
    echo $? >/io/part; mv /io/part /io/$n.status
done
"""


@contextmanager
def running_guest(image, before="", folder="/work-here"):
    """`before` is shell that root runs before Slurm starts. The user works in `folder`."""
    shutil.rmtree(FOLDER / "io", ignore_errors=True)
    (FOLDER / "io").mkdir(parents=True)
    (FOLDER / "server.sh").write_text(_SERVER)
    variables = os.environ | {"GUEST_DIR": str(FOLDER), "GUEST_SECONDS": "5400", "GUEST_MIB": "6144"}
    with subprocess.Popen([SCRIPT, FOLDER / "server.sh"], env=variables) as machine:
        guest = Guest(machine, image, folder)
        try:
            guest.as_root(f"""
                {before}
                mkdir -p {folder}; chown {ALICE} {folder}; cd {folder}
                echo 'image: {image}' >ibstack.yaml
                {cluster.SCRIPT} up
            """)
            yield guest
        finally:
            guest.send("echo o >/proc/sysrq-trigger")
            machine.wait(300)


class Guest:
    """Runs one command at a time, handed over as a file."""

    def __init__(self, machine, image, folder):
        self.machine, self.image, self.folder = machine, image, folder
        self._numbers = itertools.count()

    def send(self, script):
        stem = FOLDER / "io" / str(next(self._numbers))
        settings = f"export PATH={PATH} CLUSTER_DIR=/lab NODES=3 ADDRESS=198.18.0.1; set -e\n"
        stem.with_suffix(".part").write_text(settings + script)
        stem.with_suffix(".part").rename(stem.with_suffix(".sh"))
        return stem

    def as_root(self, script, check=True):
        stem = self.send(script)
        while not stem.with_suffix(".status").exists():
            assert self.machine.poll() is None, (FOLDER / "console.log").read_text()
            time.sleep(0.2)
        status, output, errors = (stem.with_suffix(s).read_text(errors="replace") for s in (".status", ".out", ".err"))
        return finish(subprocess.CompletedProcess(script, int(status), output, errors), check)

    def run(self, *words, check=True, before=""):
        """As an ordinary user on the guest's login node. `before` is shell that root runs first."""
        variables = checkout_variables() | {"IBSTACK_HOME": f"{self.folder}/home"}
        login = [cluster.SCRIPT, "login", ALICE, "env", *(f"{k}={v}" for k, v in variables.items())]
        command = shlex.join(map(str, [*login, "timeout", "700", *words]))
        logs = "{ status=$?; tail -n 15 home/runs/*/logs/* >&2; exit $status; }" if check else "exit"
        return self.as_root(f"cd {self.folder}\n{before}\n{command} || {logs}", check)

    def ibstack_json(self, *words, **options):
        return json.loads(self.run("ibstack", *words, "--json", **options).stdout)

    def packets(self):
        return int(self.as_root("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts").stdout)
