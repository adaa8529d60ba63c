"""What a build is handed, from the files that users and vendors write."""

import io
import shutil
import subprocess
import tarfile

import pytest

from ibstack.core.errors import InputError
from ibstack.core.settings.sections import BuildSettings
from ibstack.host.images import build_log
from ibstack.host.images.additions import Additions

IN_BUILD = "/opt/ibstack-build/additions"
# Named as in the vendor's bundles. The contents are made up: only names decide what is taken.
USER_SPACE = [
    "ibverbs-providers_2410mlnx54-1.2410068_amd64.deb",
    "libibverbs1_2410mlnx54-1.2410068_amd64.deb",
    "librdmacm1_2410mlnx54-1.2410068_amd64.deb",
    "ucx_1.18.0-1.2410068_amd64.deb",
]
OTHERS = [
    "libibverbs1-dbg_2410mlnx54-1.2410068_amd64.deb",
    "libibverbs1_2410mlnx54-1.2410068_arm64.deb",
    "mlnx-ofed-kernel-dkms_24.10.OFED.24.10.0.6.8.1-1_all.deb",
    "openmpi_4.1.7rc1-1.2410068_all.deb",
    "rdma-core_2410mlnx54-1.2410068_amd64.deb",
]


@pytest.fixture(autouse=True)
def workdir(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")


@pytest.fixture
def write(tmp_path):
    def write(name, text="", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding))

    return write


@pytest.fixture
def stage(tmp_path_factory):
    def stage(**settings):
        folder = Additions.stage(BuildSettings(**settings), tmp_path_factory.mktemp("build") / "additions").folder
        return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}

    return stage


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_requirements_as_windows_saves_them(write, stage, encoding):
    write("r.txt", "# café\r\nxarray >= 2025  # why\r\n\r\nzarr; \\\r\n python_version > '3'", encoding)
    assert stage(requirements=["r.txt"]) == {"pip.txt": "xarray >= 2025\nzarr;   python_version > '3'\n"}


def test_files_that_requirements_name_are_copied_in(write, stage):
    write("a/r.txt", "-r../b/more.txt\n--constraint=c.txt\n-e ./mine[plot]\n-f wheels\ngit+https://h.invalid/x#egg=x\n")
    write("b/more.txt", "x-1-py3-none-any.whl ; os_name == 'posix'\n")
    write("b/x-1-py3-none-any.whl", "wheel")
    write("a/c.txt", "numpy<3\n")
    write("a/wheels/y.whl", "link")
    for name in ("setup.py", ".env", "venv/pyvenv.cfg", "image.sif"):
        write(f"a/mine/{name}")
    staged = stage(requirements=["a/r.txt"])
    assert staged.pop("pip.txt").replace(IN_BUILD, "").splitlines() == [
        "/local/1/x-1-py3-none-any.whl ; os_name == 'posix'",
        "-c /sources/2/constraints.txt",
        "/sources/3/project[plot]",
        "-f /sources/4/links",
        "git+https://h.invalid/x#egg=x",
    ]
    assert staged == {
        "local/1/x-1-py3-none-any.whl": "wheel",
        "sources/2/constraints.txt": "numpy<3\n",
        "sources/3/project/setup.py": "",
        "sources/4/links/y.whl": "link",
    }


def test_a_requirements_file_that_includes_itself_is_refused(write, stage):
    write("a.txt", "-r b.txt")
    write("b.txt", "-r a.txt")
    with pytest.raises(InputError, match="includes itself"):
        stage(requirements=["a.txt"])


def test_a_project_in_git_is_copied_without_what_git_ignores(write, stage):
    for name, text in {".gitignore": "data/", "pyproject.toml": "", "src/new.py": "", "data/huge": ""}.items():
        write(name, text)
    subprocess.run(["git", "init", "-q"], check=True)
    copied = {name.removeprefix("sources/1/project/") for name in stage(project=["."])}
    assert copied == {"pip.txt", ".gitignore", "pyproject.toml", "src/new.py"}


def test_an_environment_file_gives_conda_pip_and_the_python_version(write, stage, tmp_path):
    write(
        "e.yml", "name: x\nchannels: [defaults, conda-forge]\ndependencies: [python=3.11, pip, scipy>=1, {pip: [zarr]}]"
    )
    assert stage(environment="e.yml") == {"conda.txt": "python=3.11\nscipy>=1\n", "pip.txt": "zarr\n"}
    assert Additions.stage(BuildSettings(environment="e.yml"), tmp_path / "more").python == "3.11"


@pytest.mark.parametrize(("version", "warnings"), [("2026.11.0", 0), ("2027.1.0", 1)])
def test_a_dask_above_the_tested_range_gets_a_warning(tmp_path, version, warnings):
    assert len(Additions.stage(BuildSettings(dask=version), tmp_path / "additions").warnings) == warnings


def test_dask_among_conda_packages_chooses_the_images_own(stage):
    assert stage(conda=["dask", "distributed>=2025"]) == {"pip.txt": "dask>=2025\n"}
    assert stage(conda=["conda-forge::dask-core=2025.10.0=pyhd8ed1ab_0"]) == {"dask.txt": "2025.10.0\n"}
    assert stage(conda=["dask=2025.10"], dask="2026.1.0") == {"dask.txt": "2026.1.0\n", "pip.txt": "dask==2025.10.*\n"}


def tarball(path, names):
    with tarfile.open(path, "w:gz") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(f"./MLNX_OFED_LINUX/DEBS/{name}"), io.BytesIO())
    return str(path)


@pytest.mark.parametrize("form", ["tarball", "folder", "doca"])
def test_only_user_space_verbs_and_ucx_are_taken_from_a_bundle(write, stage, tmp_path, form):
    for name in USER_SPACE + OTHERS:
        write(f"repo/usr/share/doca-host/repo/pool/{name}")
    bundle = tarball(tmp_path / "bundle.tgz", USER_SPACE + OTHERS) if form == "tarball" else "repo"
    if form == "doca":
        if not shutil.which("dpkg-deb"):
            pytest.skip("dpkg-deb is not installed")
        bundle = "doca-host_3.0.0-debian125_amd64.deb"
        write(
            "repo/DEBIAN/control", "Package: doca-host\nVersion: 3\nArchitecture: all\nMaintainer: x\nDescription: x\n"
        )
        subprocess.run(["dpkg-deb", "--nocheck", "-Zxz", "--build", "repo", bundle], check=True)
    assert sorted(stage(ofed=bundle)) == [f"ofed/{name}" for name in USER_SPACE]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["libibverbs-2410mlnx54-1.x86_64.rpm"], "holds RPMs"),
        (USER_SPACE[1:], "has no ibverbs-providers for amd64"),
        ([*USER_SPACE, "ucx_1.17.0_amd64.deb"], "several versions of ucx"),
    ],
)
def test_a_bundle_that_cannot_serve_is_refused(stage, tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        stage(ofed=tarball(tmp_path / "bundle.tgz", names))


def test_a_long_failure_keeps_its_first_error_and_its_end():
    lines = ["Collecting x\n", "noise\n", "error: first\n", *["detail\n"] * 99, "the cause\n"]
    shown = build_log.lines_that_matter(
        [*lines, "FATAL:   While performing build: while running engine: exit status 1"]
    )
    assert shown.startswith("error: first\n") and shown.endswith("the cause") and shown.count("\n") < 30
