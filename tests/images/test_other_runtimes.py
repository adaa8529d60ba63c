"""Hosts whose fakeroot or container runtime is not the lab's."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from ibstack.host.images.micromamba import find_micromamba
from tests.images.small import small_image
from tests.lab import accounts


def first_on_path(folder):
    return {"PATH": f"{folder}:{accounts.PATH}"}


def only_runtime(folder):
    return {"PATH": accounts.PATH.replace(f"{accounts.TOOLS}/apptainer/bin", str(folder))}


def reporting_version(person, words):
    """ibstack asks a runtime nothing else before it refuses."""
    program = person.write("runtime/singularity", f"#!/bin/sh\necho '{words}'\n")
    program.chmod(0o755)
    return only_runtime(program.parent)


@pytest.mark.parametrize("words", ["2.6.1-dist", "singularity version 3.8.7-1.el7"])
def test_an_old_singularity_is_refused_with_the_least_version(carol, place, words):
    variables = reporting_version(carol, words)
    notes = carol.ibstack("submit", "--dry-run", "--image", small_image(place), env=variables, check=False).stderr
    assert "needs SingularityCE 3.9 or Apptainer 1.0" in notes


def test_singularity_with_no_subuid_entry_names_both_fixes(carol, place):
    variables = reporting_version(carol, "singularity-ce version 4.1.2")
    error = carol.refused("build", "--from", small_image(place), "--pip", "xarray", env=variables)
    assert "conda-forge apptainer" in error and f"singularity config fakeroot --add {carol.user}" in error


@pytest.mark.slow
def test_the_last_singularity_before_ce_lacks_an_option_that_runs_need(carol, image, place):
    create = [find_micromamba(place), "create", "--yes", "--quiet", "--prefix", place / "old", "--always-copy"]
    subprocess.run([*create, "--override-channels", "--channel=conda-forge", "singularity=3.8"], check=True)
    variables = only_runtime(place / "old/bin")
    result = carol.run("singularity", "exec", "--mount", "type=bind", image, "true", env=variables, check=False)
    assert "unknown flag: --mount" in result.stderr
    notes = carol.ibstack("submit", "--dry-run", "--image", image, env=variables, check=False).stderr
    assert "is singularity 3.8, and ibstack needs" in notes


@pytest.fixture
def foreign_fakeroot(carol):
    """Its library needs one that the image lacks, as one that was built for a newer glibc would."""
    accounts.require("fakeroot-sysv", "gcc")
    real = next(Path("/usr/lib").glob("*/libfakeroot/libfakeroot-sysv.so"))
    script = Path(shutil.which("fakeroot-sysv")).read_text()
    folder = carol.folder / "fakeroot"
    carol.write("fakeroot/fakeroot-sysv", re.sub(r"(?m)^PATHS=.*", f"PATHS={folder}", script)).chmod(0o755)
    link = ["gcc", "-shared", "-o", folder / real.name, "-Wl,--no-as-needed", folder / "libhost.so"]
    shutil.copy(shutil.which("faked-sysv"), folder)
    shutil.copy(real, folder / "libhost.so")
    subprocess.run(link, check=True)
    return first_on_path(folder)


@pytest.mark.slow
def test_an_account_with_no_subuid_entry_builds_whatever_the_hosts_fakeroot(carol, image, foreign_fakeroot):
    carol.write("plain.def", f"Bootstrap: localimage\nFrom: {image}\n%post\n    true\n")
    plain = carol.run("apptainer", "build", "--sandbox", "plain", "plain.def", env=foreign_fakeroot, check=False)
    assert plain.returncode and "error while loading shared libraries" in plain.stderr, plain.stderr
    # cron gives files to a group of its own.
    built = carol.path("build", "--from", image, "--apt", "cron", env=foreign_fakeroot)
    packages = carol.manifest(built)["packages"]["apt"]
    assert "cron" in packages and "fakeroot" not in packages
