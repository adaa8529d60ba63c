"""Drives the lab's Slurm cluster as its users would."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.lab.accounts import ALICE, CAPTURE, PATH, TOOLS, checkout_variables, finish, unavailable

SCRIPT = Path(__file__).with_name("slurm-cluster.sh")


def eventually(probe, seconds=60):
    """The probe's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := probe()):
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        time.sleep(0.3)
    return value


def with_accounting(suite):
    """The settings for the Slurm of that Debian."""
    if not (TOOLS / f"debian-{suite}/unpacked").exists():
        unavailable(f"the Slurm of Debian {suite} is not installed; scripts/test installs it")
    return {"SLURM_ROOT": TOOLS / f"debian-{suite}", "ACCOUNTING": 1}


@contextmanager
def running_cluster(image, **settings):
    """`settings` are the variables of slurm-cluster.sh. IBSTACK_TEST_SLURM names the Debian whose Slurm is the default."""
    if suite := os.environ.get("IBSTACK_TEST_SLURM"):
        settings = with_accounting(suite) | settings
    folder = Path(tempfile.mkdtemp(prefix="ibstack-lab-", dir="/var/tmp"))
    variables = {"CLUSTER_DIR": str(folder), "PATH": PATH} | {name: str(value) for name, value in settings.items()}
    subprocess.run([SCRIPT, "up"], env=variables, check=True, timeout=120)
    try:
        yield Lab(folder, variables, image)
    finally:
        subprocess.run([SCRIPT, "down"], env=variables, check=True, timeout=60)
        shutil.rmtree(folder, ignore_errors=True)


class Lab:
    def __init__(self, folder, variables, image):
        self.folder, self.variables, self.image = folder, variables, image
        self.root = Session(self, "root", folder, {})
        self.python = ["apptainer", "-q", "exec", image, "python"]

    def session(self, user=ALICE):
        """A user in a new working folder, with runs and scratch space of its own."""
        folder = Path(tempfile.mkdtemp(prefix="work-", dir=self.folder))
        site = folder / ".site.yaml"
        site.write_text(f"image: {self.image}\nscratch: {folder}/.scratch\n")
        shutil.chown(folder, user, user)
        return Session(self, user, folder, {"IBSTACK_HOME": str(folder / ".home"), "IBSTACK_SITE_CONFIG": str(site)})

    def login(self, user, variables):
        """The words that run a command as that user, on the login node."""
        variables = checkout_variables() | variables
        return [SCRIPT, "login", user, "env", *(f"{name}={value}" for name, value in variables.items())]

    def jobs(self, columns="%j %T"):
        return self.root.run("squeue", "--noheader", "--array", f"--format={columns}").stdout.splitlines()

    def wait_until_empty(self, seconds=60):
        eventually(lambda: not self.jobs(), seconds)

    def clear(self):
        if ids := self.jobs("%F"):
            self.root.run("scancel", *set(ids), check=False)
        self.wait_until_empty()

    def own_processes(self):
        return psutil.Process(int((self.folder / "init.pid").read_text())).children(recursive=True)

    def processes(self, containing=""):
        found = []
        for process in self.own_processes():
            try:
                if containing in " ".join(process.cmdline()) and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
            except psutil.NoSuchProcess:
                continue
        return found


class Session:
    def __init__(self, lab, user, folder, variables):
        self.lab, self.user, self.folder, self.variables = lab, user, folder, variables

    def _command(self, words, env):
        return [*self.lab.login(self.user, self.variables | (env or {})), *map(str, words)]

    def start(self, *words, env=None, **options):
        place = {"cwd": self.folder, "env": self.lab.variables, "start_new_session": True}
        return subprocess.Popen(self._command(words, env), **(CAPTURE | place | options))

    def run(self, *words, env=None, check=True, timeout=180, input=None, **options):
        with self.start(*words, env=env, stdin=subprocess.PIPE, **options) as process:
            try:
                output, errors = process.communicate(input, timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise AssertionError(
                    f"{words} timed out: {process.communicate(timeout=10)}\n{self.all_logs()}"
                ) from None
        if check and process.returncode:
            errors += self.all_logs()
        return finish(subprocess.CompletedProcess(words, process.returncode, output, errors), check)

    def ibstack(self, *words, **options):
        return self.run("ibstack", *words, **options)

    def submit(self, *words, **options):
        """Returns the status once the workers are ready."""
        return json.loads(self.ibstack("submit", "--wait", "--json", *words, **options).stdout)

    def status(self, *words):
        return json.loads(self.ibstack("status", "--json", *words).stdout)

    def write(self, name, text, mode=0o644):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        path.chmod(mode)
        return path

    def client_words(self, code):
        """A client that ibstack does not start. The code has `client`, and gives its result to answer()."""
        prelude = "import json, os, sys, time, ibstack\nclient = ibstack.connect()\n"
        prelude += "answer = lambda value: print(json.dumps(value), flush=True)\n"
        return [*self.lab.python, "-c", prelude + textwrap.dedent(code)]

    def client(self, code, **options):
        return json.loads(self.run(*self.client_words(code), **options).stdout.splitlines()[-1])

    def program(self, python, code, **options):
        """Runs a script on the login node, outside any container. Returns what its last line of output holds as JSON."""
        script = self.write("program.py", code)
        return json.loads(self.run(python, script, **options).stdout.splitlines()[-1])

    def all_logs(self):
        logs = sorted(self.folder.glob(".home/runs/*/logs/*"))
        return "".join(f"\n--- {log.name}\n{log.read_text(errors='replace')[-2500:]}" for log in logs[:6])
