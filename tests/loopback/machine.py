"""This machine in the place of the lab: real runs on loopback, with a mock Slurm, no image and no root."""

import getpass
import json
import shutil
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.lab.accounts import REPOSITORY
from tests.lab.cluster import Lab, Session
from tests.loopback.mock_slurm import running_mock

# Nothing may listen beyond loopback. So no test here uses the protocol ucx, which listens on every address.
SITE_SETTINGS = {"image": "none", "interface": "lo", "dashboard": "off"}


@contextmanager
def running_machine():
    # pytest's own folders have paths that are too long for a Unix socket.
    folder = Path(tempfile.mkdtemp(prefix="ibstack-loopback-", dir="/var/tmp"))
    try:
        with running_mock(folder) as slurm:
            machine = Machine(folder, slurm)
            try:
                yield machine
            finally:
                machine.kill_everything()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class Machine(Lab):
    def __init__(self, folder, slurm):
        variables = {
            "PATH": f"{folder}/bin:{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": str(REPOSITORY),
            "SLURM_CONF": str(folder / "socket"),
            "HOME": str(folder),
            "HOSTNAME": "login",
            "USER": getpass.getuser(),
            "LANG": "C.UTF-8",
            "LOOPBACK_FOLDER": str(folder),
        }
        super().__init__(folder, variables, "none")
        self.slurm = slurm
        self.python = [sys.executable]

    def session(self):
        folder = Path(tempfile.mkdtemp(prefix="work-", dir=self.folder))
        site = folder / ".site.yaml"
        site.write_text(json.dumps(SITE_SETTINGS | {"scratch": f"{folder}/.scratch"}))
        variables = {"IBSTACK_HOME": str(folder / ".home"), "IBSTACK_SITE_CONFIG": str(site)}
        return Session(self, getpass.getuser(), folder, variables)

    def login(self, user, variables):
        return ["/usr/bin/env", *(f"{name}={value}" for name, value in variables.items())]

    def own_processes(self):
        """They are known by a variable, which even a process that has left its parent keeps."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("LOOPBACK_FOLDER") == str(self.folder):
                    found.append(process)
        return found

    def kill_everything(self):
        with self.slurm.lock:
            for job in self.slurm.queue.jobs:
                job.end("CANCELLED")
            while processes := self.processes():
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
