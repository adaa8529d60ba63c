"""Has a released commit write tests/release/recorded/COMMIT, in the lab: `python -m tests.release.record COMMIT`, as root.

That folder is written once, and never changed to make a test pass.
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
_LEFT_OUT = shutil.ignore_patterns("tls.pem", "reserve", "*.zip", "*.sbatch", ".*")
_KEPT_SCRIPTS = ("prologue.sh", "settings.sh", "submit.sh")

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
    def __init__(self, user, commit):
        self.user, self.commit, self.folder, self.answers = user, commit, RECORDED / commit, {}

    def portable(self, text):
        places = {self.user.lab.image: "/shared/image.sif", accounts.TOOLS: "/shared", self.user.folder: USER_FOLDER}
        for place, name in places.items():
            text = text.replace(str(place), name)
        return text

    def save(self, name, value):
        (self.folder / name).write_text(self.portable(json.dumps(value, indent=1)) + "\n")

    def ask(self, *words):
        return json.loads(self.user.ibstack(*words, "--json", check=False).stdout)

    def settings(self):
        (self.folder / "settings").mkdir()
        self.user.write("jobqueue.yaml", JOBQUEUE)
        for name, options in {"init.yaml": [], "converted.yaml": ["--from-jobqueue", "jobqueue.yaml"]}.items():
            self.user.ibstack("init", *options)
            self.answers[name] = self.ask("config", "--image", "default", "--scratch", "/tmp")
            shutil.move(self.user.folder / "ibstack.yaml", self.folder / "settings" / name)

    def store(self):
        variables = released_variables(self.commit)
        code = SMALL_IMAGE.format(image=self.user.lab.image, folder=self.user.folder)
        subprocess.run([sys.executable, "-c", code], cwd=variables["PYTHONPATH"], env=variables, check=True)
        self.user.ibstack("images", "publish", "./small.sif", "--store", "store", "--name", "dask")
        self.user.ibstack("images", "tag", "dask", "dask:paper", "--store", "store")
        self.answers["store"] = self.ask("images", "list", "--store", "store")
        shutil.copytree(self.user.folder / "store", self.folder / "store", symlinks=True)

    def bundle(self):
        self.user.ibstack("doctor", "--bundle", "bundle.json")
        self.answers["bundle"] = self.ask("submit", "--dry-run", "--site", "bundle.json", "--workers", "300")
        self.save("bundle.json", json.loads((self.user.folder / "bundle.json").read_text()))

    def run(self, name):
        status = self.answers[name] = self.ask("status", name)
        shutil.copytree(status["directory"], self.folder / "runs" / name, ignore=_LEFT_OUT)
        for script in (self.folder / "runs" / name / "slurm").iterdir():
            if script.name not in _KEPT_SCRIPTS:
                script.unlink()
        for file in (path for path in (self.folder / "runs" / name).rglob("*") if path.is_file()):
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
        user.ibstack("exec", "--", "python", "-c", "import distributed; distributed.Client().submit(abs, 1).result()")
        user.ibstack("stop")
        self.run("stopped")
        self.answers["report"] = self.ask("report", "stopped")
        user.ibstack("submit", "--name", "failed", "--interface", "ib0", "--preload", "absent")
        eventually(lambda: self.ask("status", "failed")["state"] == "failed")
        user.ibstack("stop", "failed")
        self.run("failed")
        printed["status --prune 0"] = self.ask("status", "--prune", "0")
        self.save("fields.json", {command: fields(answer) for command, answer in printed.items()})


def main(commit):
    (RECORDED / commit).mkdir()
    accounts.make_accounts()
    variables = released_variables(commit)
    with running_cluster(released_image(commit)) as lab:
        recorder = Recorder(lab.session(), commit)
        recorder.user.variables |= variables
        described = subprocess.check_output([sys.executable, "-P", RECORDED.with_name("surface.py")], env=variables)
        recorder.save("surface.json", json.loads(described))
        recorder.settings()
        recorder.store()
        recorder.bundle()
        recorder.runs()
        recorder.save("answers.json", recorder.answers)


if __name__ == "__main__":
    main(sys.argv[1])
