"""Which image, Python and UCX a run gets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.ports import Port
from ibstack.core.fabric.ucx_policy import UcxPolicy
from ibstack.core.libraries import SPARE_UCX, UCX_FOLDER
from ibstack.core.settings.spec import Spec
from ibstack.host.images.spare_ucx import relocated, spare_ucx
from ibstack.host.runs.python_submit import SubmitRequest, spec_for_caller
from ibstack.runtime.startup import ucx_search
from ibstack.runtime.startup.activation import put_on_path
from tests.lab.accounts import REPOSITORY
from tests.pure.login_node import LoginNode

CALLER = {"python_env": sys.prefix, "image": None, "bind": ["/project/src"], "env": {"PYTHONPATH": "/project/src"}}


@pytest.fixture
def node(tmp_path, monkeypatch, capsys):
    return LoginNode(tmp_path, monkeypatch, capsys)


@pytest.mark.parametrize(
    ("file", "given", "expected"),
    [
        ("", {}, ("none", None, False)),
        ("image: none\nbind: /tmp", {}, ("none", None, False)),
        ("", {"python_env": "/other"}, ("none", "/other", False)),
        ("image: default", {}, ("default", sys.prefix, True)),
        ("contain: true", {}, ("default", sys.prefix, True)),
        ("trusted_keys: key.pem", {}, ("default", sys.prefix, True)),
        ("", {"bind": ["/tmp"]}, ("default", sys.prefix, True)),
        ("", {"image": "docker://a/b"}, ("docker://a/b", None, False)),
    ],
)
def test_slurmcluster_has_no_image_unless_a_setting_speaks_of_one(node, file, given, expected):
    node.write("site.yaml", file)
    spec = spec_for_caller(SubmitRequest(given), CALLER)
    assert (spec.image, spec.python_env, "PYTHONPATH" in spec.env) == expected


@pytest.mark.parametrize(
    ("prologue", "is_noted"),
    [
        ("module load cdo", True),
        ("export PYTHONPATH=/x", True),
        ("module load apptainer/1.4", False),
        ("# module load cdo\nexport CMIP_PATH=/x", False),
    ],
)
def test_a_prologue_that_loads_software_for_an_image_is_told_of_no_image(node, prologue, is_noted):
    assert ("--image none" in node.ibstack("submit", "--dry-run", "--prologue", prologue).err) == is_noted


def test_no_image_may_be_named_none(node):
    assert "none cannot name an image" in node.refusal("images", "tag", "default", "none")
    assert "none cannot name an image" in node.refusal("build", "--name", "none")
    node.write("sandbox/bin/sh", "")
    assert "none cannot name an image" in node.refusal("images", "publish", "./sandbox", "--name", "none")


def test_the_runs_python_is_the_first_on_path_and_tools_keep_their_place(node, monkeypatch):
    tools, system, own = (node.write(name, "").parent for name in ("tools/cdo", "usr/python3", "env/python"))
    for before, after in (([tools, system], [tools, own, system]), ([tools], [tools, own]), ([own, system],) * 2):
        monkeypatch.setenv("PATH", os.pathsep.join(map(str, before)))
        put_on_path(own / "python")
        assert list(map(Path, os.environ["PATH"].split(os.pathsep))) == after


def test_a_borrowed_ucx_loads_whole_in_the_systems_python(node, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    prefix = spare_ucx(Spec(image="none"))
    assert spare_ucx(Spec(image="none")) == prefix and spare_ucx(Spec(trusted_keys=("key.pem",))) == ""
    assert os.fsencode(f"{prefix}/etc/libibverbs.d\0") in Path(prefix, "lib/libibverbs.so.1").read_bytes()
    code = """if True:
        from ibstack.runtime.startup import ucx_library as ucx
        import ctypes, glob, os
        for module in ucx.VERBS_MODULES: ucx.load_module(module)
        for provider in glob.glob(os.environ["IBSTACK_UCX_FOLDER"] + "/libibverbs/*"): ctypes.CDLL(provider)
        print(*{file.parent for stem in "ucp ucs uct ibverbs rdmacm mlx5 nl".split() for file in ucx.loaded_copies("lib" + stem)})
    """
    variables = {"PYTHONPATH": str(REPOSITORY), UCX_FOLDER: f"{prefix}/lib"}
    assert subprocess.check_output(["/usr/bin/python3", "-Bc", code], env=variables, text=True) == f"{prefix}/lib\n"


def test_a_path_that_does_not_fit_is_not_written_into_a_library():
    library = b"a\0/old/etc/libibverbs.d\0\0\0b"
    assert relocated(library, Path("/old"), Path("/newer")) == b"a\0/newer/etc/libibverbs.d\0b"
    with pytest.raises(OSError, match="too long"):
        relocated(library, Path("/old"), Path("/newest"))


def test_an_environment_with_verbs_of_its_own_borrows_no_ucx_and_loses_its_ports(node, monkeypatch):
    prefix = node.write("env/lib/libibverbs.so.1", "").parents[1]
    monkeypatch.setenv(SPARE_UCX, f"{sys.base_prefix}/lib")
    monkeypatch.setattr(sys, "base_prefix", str(prefix))
    ports = [Port("mlx5_0", 1, "InfiniBand", "ACTIVE", 100, ("ib0",), frozenset(), Path())]
    policy = ucx_search.with_usable_ucx(UcxPolicy.resolve(Spec(image="none"), ports))
    assert (policy.ports, policy.why_no_rdma) == (
        (),
        f"no UCX can be used, as {prefix}/lib has verbs libraries and no UCX",
    )
    with pytest.raises(IbstackError, match=f"RDMA is required(.|\n)*conda install -p {prefix}"):
        ucx_search.with_usable_ucx(UcxPolicy.resolve(Spec(image="none", rdma="require"), ports))
