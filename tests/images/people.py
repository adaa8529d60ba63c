"""The lab's accounts outside the cluster, each with an ibstack home and a working folder of its own."""

import json
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest

from ibstack.host.images.sif import Sif
from tests.lab import accounts

APPTAINER = shutil.which("apptainer", path=accounts.PATH)


class Person:
    def __init__(self, user, place):
        self.user, self.folder = user, Path(tempfile.mkdtemp(prefix=f"{user}-", dir=place))
        self.home, self.scratch = self.folder / "home", self.folder / "tmp"
        self.store = self.home / "images"
        self.scratch.mkdir()
        for folder in (self.folder, self.scratch):
            shutil.chown(folder, user, user)
            folder.chmod(0o755)
        self.variables = {"IBSTACK_HOME": str(self.home), "TMPDIR": str(self.scratch)}

    def run(self, *words, env=None, **options):
        return accounts.as_user(self.user, *words, cwd=self.folder, env=self.variables | (env or {}), **options)

    def shell(self, script, **options):
        return self.run("bash", "-c", textwrap.dedent(script), **options)

    def ibstack(self, *words, **options):
        return self.run("ibstack", *words, **options)

    def images(self, *words, **options):
        return self.ibstack("images", *words, **options)

    def path(self, *words, **options):
        """Of the image that a command prints."""
        return Path(self.ibstack(*words, **options).stdout.strip())

    def manifest(self, image):
        return json.loads(self.images("inspect", image, "--json").stdout)["manifest"]

    def python(self, image, code, **options):
        return self.run("apptainer", "-q", "exec", image, "python", "-c", textwrap.dedent(code), **options).stdout

    def refused(self, *words, status=2, **options):
        """The one error that a command prints."""
        result = self.ibstack(*words, check=False, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr.count("\nHint: ") == 1 and "\nTraceback" not in f"\n{result.stderr}", result.stderr
        print(result.stderr)
        return result.stderr

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def project(self, name, files, dependencies=(), more=""):
        """A Python project whose wheel has these files."""
        for file, text in files.items():
            self.write(f"{name}/src/{file}", text)
        return self.write(
            f"{name}/pyproject.toml",
            f"""
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"
            [project]
            name = "{name}"
            version = "1.0"
            dependencies = {json.dumps(list(dependencies))}
            [tool.hatch.build.targets.wheel]
            only-include = ["src"]
            sources = ["src"]
            {more}
            """,
        ).parent

    def reuse_debian(self):
        """Spares a second debootstrap."""
        (self.home / "cache").mkdir(parents=True)
        for file in (accounts.home(accounts.ALICE) / ".ibstack/cache").glob("debian-*.sif"):
            shutil.copy(file, self.home / "cache")
        subprocess.run(["chown", "-R", f"{self.user}:", self.home], check=True)
        return self


@pytest.fixture(scope="module")
def place():
    """A folder in which every account can write, as on a shared file system."""
    accounts.require("ibstack", "apptainer")
    accounts.make_accounts()
    folder = Path(tempfile.mkdtemp(prefix="ibstack-images-", dir="/var/tmp"))
    folder.chmod(0o1777)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def alice(place):
    return Person(accounts.ALICE, place)


@pytest.fixture
def bob(place):
    return Person(accounts.BOB, place)


@pytest.fixture
def carol(place):
    return Person(accounts.CAROL, place)


def make_keys(person, name, algorithm="ed25519"):
    """The private and the public key."""
    person.run("openssl", "genpkey", "-algorithm", *algorithm.split(), "-out", f"{name}.pem")
    person.run("openssl", "pkey", "-in", f"{name}.pem", "-pubout", "-out", f"{name}.pub")
    return person.folder / f"{name}.pem", person.folder / f"{name}.pub"


def unpack(image, folder):
    root = Path(tempfile.mkdtemp(dir=folder), "root")
    offset = str(Sif.open(image).file_system.offset)
    subprocess.run([Path(APPTAINER).with_name("unsquashfs"), "-q", "-n", "-o", offset, "-d", root, image], check=True)
    return root


def files_that_mention(image, texts, folder):
    """Of the image's files and its SIF metadata, those that hold one of the texts."""
    root = unpack(image, folder)
    with image.open("rb") as file:
        (root / "SIF metadata").write_bytes(file.read(Sif.open(image).file_system.offset))
    found = subprocess.run(["grep", "-rlF", *(f"-e{text}" for text in texts), "."], cwd=root, **accounts.CAPTURE)
    shutil.rmtree(root)
    assert found.returncode in (0, 1), found.stderr
    return found.stdout.splitlines()


def interrupt(person, arguments, step, signal="INT", env=None):
    """Signals ibstack a second into a step of its build, and gives its exit status."""
    script = f"""
        set -m
        ibstack {arguments} 2>progress &
        until grep -qs '{step}' progress; do kill -0 $! || exit 9; sleep 0.1; done
        sleep 1; kill -{signal} $!; wait $!
    """
    status = person.shell(script, env=env, check=False).returncode
    assert "Traceback" not in (person.folder / "progress").read_text()
    return status
