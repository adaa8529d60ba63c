"""Runs on what users have: an image that ibstack did not build, a plain venv, an environment with MPI."""

import json
import socket
import subprocess

import pytest

from tests.lab import accounts, environments
from tests.lab.cluster import eventually
from tests.lab.faults import assert_nothing_is_left

WHERE = """
    import json, os, sys, dask.array, distributed

    def where():
        return [sys.executable, os.path.basename(os.getenv("APPTAINER_CONTAINER", "")), os.getenv("FLAVOUR")]

    client = distributed.Client()
    total = dask.array.ones((8, 4096), chunks=(1, -1)).rechunk((8, 512), method="p2p").sum().compute()
    assert where() == client.run_on_scheduler(where) == client.submit(where).result()
    print(json.dumps([total, *where()]))
"""
MPI = """
    import distributed, subprocess, sys
    code = "from mpi4py import MPI; total = MPI.COMM_WORLD.reduce(1); total and print(total)"
    output = lambda *words: subprocess.check_output(words, text=True, timeout=60).split()
    client = distributed.Client()
    print(len(client.submit(output, "mpiexec", "-n", "2", "hostname").result()), end=" ")
    print(*client.submit(output, "mpiexec", "-n", "2", "python", "-c", code).result())
"""


def run_where(user, *options, **more):
    result = user.ibstack("run", *options, user.write("where.py", WHERE), **more)
    total, *place = json.loads(result.stdout.splitlines()[-1])
    assert total == 8 * 4096
    return place, result.stderr


@pytest.fixture
def registry(tmp_path):
    """Gives a function that pushes the foreign image under one tag, with a variable in its configuration."""
    accounts.require("docker-registry", "skopeo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"version": 0.1, "http": {"addr": address}, "storage": {"filesystem": {"rootdirectory": str(tmp_path)}}}
    (tmp_path / "registry.yml").write_text(json.dumps(settings))
    layer = tmp_path / "layer.tar"
    subprocess.run(["tar", "-cf", layer, "-C", environments.foreign_sandbox(), "."], check=True)
    with subprocess.Popen(["docker-registry", "serve", tmp_path / "registry.yml"], stderr=subprocess.DEVNULL) as server:
        try:
            image = f"docker://{address}/science:1"
            push = ["skopeo", "copy", "--quiet", "--dest-tls-verify=false", f"tarball:{layer}", image]
            eventually(lambda: subprocess.run(push, check=False).returncode == 0)
            yield image
        finally:
            server.terminate()


@pytest.mark.slow
def test_an_image_from_a_registry_is_pulled_into_the_store_and_runs(alice, registry):
    # The lab's login node has a loopback of its own, so the pull is made from outside it.
    variables = alice.variables | {"APPTAINER_NOHTTPS": "1", "APPTAINER_CACHEDIR": str(alice.folder / ".cache")}

    def outside(*words, **options):
        return accounts.as_user(alice.user, "ibstack", *words, cwd=alice.folder, env=variables, **options)

    code = "import distributed, os; print(os.environ['APPTAINER_CONTAINER'])"
    first, second = (outside("exec", "--no-run", "--image", registry, "python", "-c", code) for _ in range(2))
    assert ("Pulling" in first.stderr, "Pulling" in second.stderr, second.stdout) == (True, False, first.stdout)
    assert "foreign" in outside("images").stdout
    missing = outside("exec", "--no-run", "--image", registry + "0", "python", check=False)
    assert (missing.returncode, "cannot pull" in missing.stderr) == (2, True), missing.stderr
    pulled = first.stdout.strip()
    assert run_where(alice, "--image", pulled)[0] == ["/usr/bin/python3", pulled.rpartition("/")[2], None]


def test_a_foreign_sandbox_runs_on_its_own_python(alice):
    place, _ = run_where(alice, "--image", environments.foreign_sandbox(), "--workers", "2", env={"FLAVOUR": "shell"})
    assert place == ["/usr/bin/python3", "foreign", "shell"]
    assert_nothing_is_left(alice)


@pytest.mark.slow
def test_an_image_that_cannot_serve_is_refused_before_anything_is_queued(alice):
    no_dask = environments.foreign_sandbox("foreign-no-dask", with_dask=False)
    no_python = environments.foreign_sandbox("foreign-no-python", with_python=False, with_dask=False)
    alice.run(
        "sh", "-c", "openssl genpkey -algorithm ed25519 -out key.pem; openssl pkey -in key.pem -pubout -out pub.pem"
    )
    for options, words in (
        ([no_dask], "has no Dask in its Python, /usr/bin/python3"),
        ([no_python], "has no Python"),
        ([environments.foreign_sandbox(), "--python-env", "/opt/bin/python"], "has no /opt/bin/python"),
        ([environments.foreign_sandbox(), "--set", "trusted_keys=pub.pem"], "is not signed"),
        (["docker://127.0.0.1:1/x", "--set", "trusted_keys=pub.pem"], "is not signed"),
        (["none", "--set", "trusted_keys=pub.pem"], "only signed images"),
    ):
        refused = alice.ibstack("submit", "--image", *options, check=False)
        assert (refused.returncode, words in refused.stderr, "Hint:" in refused.stderr) == (2, True, True), (
            refused.stderr
        )
    assert alice.lab.jobs() == []


@pytest.mark.slow
def test_a_venv_on_the_systems_python_runs_with_no_image_unless_a_container_is_required(alice):
    prefix = environments.on_system_python()
    place, said = run_where(alice, "--python-env", prefix)
    assert place == [f"{prefix}/bin/python", "", None]
    assert said.count("This run has no image, because the environment") == 1
    for option, setting in ((["--set", "contain=true"], "contain"), (["--bind", "/srv:/data"], "the bind /srv:/data")):
        refused = alice.ibstack("submit", "--python-env", prefix, *option, check=False)
        assert (refused.returncode, f"with {setting}, it cannot" in refused.stderr) == (2, True), refused.stderr


@pytest.mark.slow
def test_an_environment_that_needs_a_library_of_the_hosts_runs_with_no_image(alice):
    alice.run(environments.mpi() / "bin/python", "-m", "venv", "--without-pip", "--system-site-packages", "mine")
    alice.write("mine/lib/python3.12/site-packages/msgpack.py", ONLY_ON_THE_HOST)
    said = alice.ibstack("submit", "--dry-run", "--python-env", "mine").stderr
    assert "This run has no image" in said and "libmunge.so.2" in said


ONLY_ON_THE_HOST = """
    import ctypes, importlib, os, sys
    ctypes.CDLL("libmunge.so.2")
    sys.path.remove(os.path.dirname(__file__))
    del sys.modules["msgpack"]
    importlib.import_module("msgpack")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [[], ["--image", "none"], ["--image", "none", "--workers", "2", "--workers-per-node", "1", "--nodes-per-job", "2"]],
)
def test_a_task_runs_mpiexec(alice, options):
    result = alice.ibstack("run", "--python-env", environments.mpi(), *options, alice.write("mpi.py", MPI))
    assert (result.stdout.splitlines()[-1], "has no image" in result.stderr) == ("2 2", False)


@pytest.mark.slow
def test_in_an_image_what_is_missing_leads_to_no_image_and_path_may_be_set(alice):
    said = alice.ibstack(
        "submit", "--wait", "--prologue", "PATH=/my/tools:$PATH", "--env", "PATH=/my/bin:/usr/bin"
    ).stderr
    assert "With --image none, tasks have both." in said
    start = "import distributed, os, subprocess; client = distributed.Client(); "
    for code, missing in (("subprocess.run, ['git']", "git"), ("__import__, 'cdo'", "the module cdo")):
        result = alice.ibstack("exec", "python", "-c", f"{start}client.submit({code}).result()", check=False)
        assert f"Hint: {missing} is not in the container. With --image none" in result.stderr
    code = f"{start}print(client.submit(os.getenv, 'PATH').result())"
    assert alice.ibstack("exec", "python", "-c", code).stdout == "/my/bin:/usr/bin:/opt/ibstack/bin\n"
