"""Has the released commit write tests/release/recorded, in the lab: `python -m tests.release.record`, as root.

That folder is written once a release, and never changed to make a test pass.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from tests.lab import accounts
from tests.lab.cluster import eventually, running_cluster
from tests.release.checkout import released_image, released_variables
from tests.release.surface import fields

RECORDED = Path(__file__).with_name("recorded")
USER_FOLDER = "/home/user"
"""Stands in the files for the folder that they were written in."""
_LEFT_OUT = shutil.ignore_patterns("tls.pem", "reserve", "*.sbatch", "common.sh", ".*")

JOBQUEUE = """\
jobqueue:
  slurm:
    cores: 8
    processes: 4
    memory: 16GB
    walltime: "01:30:00"
    queue: batch
    job-extra-directives: ["--qos=long", "--mail-type=END"]
    job-script-prologue: ["export YEAR=2025"]
    worker-extra-args: ["--resources", "MEM=2"]
    scheduler-options: {port: 8786}
distributed: {worker: {memory: {target: 0.7}}}
"""
SMALL_IMAGE = """
from dataclasses import asdict
from pathlib import Path
from ibstack.host.images.lookup import read_image
from tests.images.small import small_image
manifest = asdict(read_image(Path("{image}")).manifest)
small_image("{folder}", size=64, **manifest).rename("{folder}/small.sif")
"""


class Recorder:
    def __init__(self, user):
        self.user, self.answers = user, {}

    def portable(self, text):
        places = {self.user.lab.image: "/shared/image.sif", accounts.TOOLS: "/shared", self.user.folder: USER_FOLDER}
        for place, name in places.items():
            text = text.replace(str(place), name)
        return text

    def save(self, name, value):
        (RECORDED / name).write_text(self.portable(json.dumps(value, indent=1)) + "\n")

    def ask(self, *words):
        return json.loads(self.user.ibstack(*words, "--json", check=False).stdout)

    def settings(self):
        (RECORDED / "settings").mkdir()
        self.user.write("jobqueue.yaml", JOBQUEUE)
        for name, options in {"init.yaml": [], "converted.yaml": ["--from-jobqueue", "jobqueue.yaml"]}.items():
            self.user.ibstack("init", *options)
            self.answers[name] = self.ask("config", "--image", "default", "--scratch", "/tmp")
            shutil.move(self.user.folder / "ibstack.yaml", RECORDED / "settings" / name)

    def store(self):
        variables = released_variables()
        code = SMALL_IMAGE.format(image=self.user.lab.image, folder=self.user.folder)
        subprocess.run([sys.executable, "-c", code], cwd=variables["PYTHONPATH"], env=variables, check=True)
        self.user.ibstack("images", "publish", "./small.sif", "--store", "store", "--name", "dask")
        self.user.ibstack("images", "tag", "dask", "dask:paper", "--store", "store")
        self.answers["store"] = self.ask("images", "list", "--store", "store")
        shutil.copytree(self.user.folder / "store", RECORDED / "store", symlinks=True)

    def run(self, name):
        status = self.answers[name] = self.ask("status", name)
        shutil.copytree(status["directory"], RECORDED / "runs" / name, ignore=_LEFT_OUT)
        for file in (path for path in (RECORDED / "runs" / name).rglob("*") if path.is_file()):
            file.write_text(self.portable(file.read_text()))

    def runs(self):
        user, shape = self.user, ["--workers", "3", "--workers-per-node", "2", "--exclusive", "--env", "YEAR=2025"]
        user.ibstack("submit", "--name", "pending", "--set", "scheduler.options=--hold", *shape)
        self.run("pending")
        user.ibstack("stop")
        user.submit("--name", "running", *shape)
        self.run("running")
        self.answers["dashboard"] = self.ask("dashboard")
        printed = {" ".join(w): self.ask(*w) for w in (["verify"], ["doctor"], ["submit", "--dry-run"])}
        user.ibstack("stop")
        user.submit("--name", "stopped", *shape)
        user.ibstack("stop")
        self.run("stopped")
        user.ibstack("submit", "--name", "failed", "--interface", "ib0", "--preload", "absent")
        eventually(lambda: self.ask("status", "failed")["state"] == "failed")
        user.ibstack("stop", "failed")
        self.run("failed")
        printed["status --prune 0"] = self.ask("status", "--prune", "0")
        self.save("fields.json", {command: fields(answer) for command, answer in printed.items()})


def main():
    RECORDED.mkdir()
    accounts.make_accounts()
    variables = released_variables()
    with running_cluster(released_image()) as lab:
        recorder = Recorder(lab.session())
        recorder.user.variables |= variables
        described = subprocess.check_output([sys.executable, "-P", RECORDED.with_name("surface.py")], env=variables)
        recorder.save("surface.json", json.loads(described))
        recorder.settings()
        recorder.store()
        recorder.runs()
        recorder.save("answers.json", recorder.answers)


if __name__ == "__main__":
    main()
