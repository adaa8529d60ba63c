"""Carol, who has neither root nor a subuid entry, adds packages to the site's image."""

import functools
import http.server
import json
import os
import socket
import threading
import zipfile
from pathlib import Path

import pytest

from ibstack.host.images.integrity import file_hash
from ibstack.host.images.proxy_and_mirrors import debian_mirror
from tests.images.people import Person, files_that_mention, interrupt, make_keys
from tests.lab import accounts

pytestmark = [pytest.mark.slow, pytest.mark.heavy, pytest.mark.xdist_group("extending")]

SECRET = "site-secret-7f3a9c"


def make_wheel(folder, name):
    path = folder / f"{name}-999-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", "")
        wheel.writestr(f"{name}-999.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 999\n")
        wheel.writestr(f"{name}-999.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-999.dist-info/RECORD", "")
    return path


@pytest.fixture(scope="module")
def site(image, place):
    """A store with a signed image."""
    admin = Person(accounts.BOB, place)
    key, _ = make_keys(admin, "site")
    admin.images("publish", image, "--store", place / "store", "--name", "default", "--key", key)
    return {"IBSTACK_IMAGES": str(place / "store")}


@pytest.fixture(scope="module")
def mirror(place):
    """The site's own package index, with a password in its address."""
    make_wheel(place / "index/ibstack-test-mirrored", "ibstack_test_mirrored")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=place / "index")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://carol:{SECRET}@127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(scope="module")
def extended(site, mirror, place):
    """One build with every kind of addition. Gives Carol, the command, its result and the image."""
    carol = Person(accounts.CAROL, place)
    # UCX's wheel comes in as a dependency here, as it does with several RAPIDS packages.
    carol.project("analysis", {"analysis.py": "ANSWER_OF_CAROL = 42"}, ["libucx-cu12", "ibstack"])
    wheel = make_wheel(carol.folder / "lists/wheels", "ibstack_test_hashed")
    carol.write("lists/locked.txt", f"./wheels/{wheel.name} \\\n    --hash=sha256:{file_hash(wheel)}\n")
    carol.write("lists/requirements.txt", "-r more/nested.txt  # a comment\n")
    carol.write("lists/more/nested.txt", "ibstack-test-mirrored\n")
    # Conda's numpy then replaces pip's.
    carol.write(
        "environment.yml", "channels: [conda-forge]\ndependencies:\n- bottleneck\n- pip\n- pip:\n  - tabulate\n"
    )
    carol.write("ibstack.yaml", "build:\n  from: default\n  project: analysis\n  environment: environment.yml\n")
    authority = carol.write("ca.pem", f"# {SECRET}\n")
    carol.variables |= site | {"PIP_EXTRA_INDEX_URL": mirror, "REQUESTS_CA_BUNDLE": str(authority)}
    carol.variables["no_proxy"] = f"{os.environ.get('no_proxy', 'localhost')},127.0.0.1,{SECRET}.invalid"
    # Conda's dask-jobqueue brings conda's own Dask.
    words = ["build", "--pip", "xarray", "--conda", "jq", "--conda", "dask-jobqueue", "--apt", "tree,cron"]
    words += ["--requirements", "lists/requirements.txt", "--requirements", "lists/locked.txt"]
    result = carol.ibstack(*words)
    print(result.stderr)
    return carol, words, result, Path(result.stdout.strip())


def test_every_kind_of_addition_is_there_and_listed(extended, image):
    carol, _, result, path = extended
    assert "Installing Python" not in result.stderr
    assert carol.path("images", "path") == path
    code = """
        import subprocess, analysis, bottleneck, dask_jobqueue, ibstack_test_hashed, ibstack_test_mirrored, numpy, tabulate, xarray
        for program in ("jq", "tree"):
            subprocess.run([program, "--version"], check=True, capture_output=True)
        print(analysis.ANSWER_OF_CAROL, bottleneck.nansum(xarray.DataArray([1.0, 2.0]).values), numpy.__version__)
    """
    before, after = carol.manifest(image), carol.manifest("default")
    assert carol.python(path, code).split() == ["42", "3.0", after["packages"]["conda"]["numpy"]]
    assert {"analysis", "xarray", "tabulate", "ibstack-test-hashed"} <= after["packages"]["pip"].keys()
    assert "jq" in after["packages"]["conda"] and "tree" in after["packages"]["apt"]
    assert after["parent"] == before["recipe"] and "pip xarray" in after["additions"]
    listed = [line.split() for line in carol.images("inspect", "--packages").stdout.splitlines()]
    assert ["pip", "analysis", "1.0"] in listed


def test_ucx_and_dask_are_as_they_were_and_each_package_is_there_once(extended, image):
    carol, _, result, path = extended
    before, after = carol.manifest(image), carol.manifest(path)
    assert "Leaving out libucx-cu12" in result.stderr and "libucx-cu12" not in after["packages"]["pip"]
    assert all(after["versions"][name] == before["versions"][name] for name in ("ucx", "rdma-core", "dask", "python"))
    code = """
        import collections, importlib.metadata, json, pathlib, ucxx, xarray
        counts = collections.Counter(package.name.lower() for package in importlib.metadata.distributions())
        from ibstack.runtime.startup.ucx_library import loaded_copies  # Only now: the runtime brings its own metadata.
        folders = [str(path.parent) for path in loaded_copies("libucp")]
        print(json.dumps([max(counts.values()), folders, pathlib.Path(xarray.__cached__).exists()]))
    """
    assert json.loads(carol.python(path, code)) == [1, ["/opt/ibstack/lib"], True]


def test_the_sites_proxy_mirrors_and_ca_are_not_baked_in(extended, place):
    """The extension has all the files of the base image too. Carol's own module shows that the search works."""
    carol, _, _, path = extended
    traces = [SECRET, f"deb {debian_mirror()}".rstrip("/"), f"MirrorURL: {debian_mirror()}", "ANSWER_OF_CAROL = "]
    assert files_that_mention(path, traces, place) == ["./opt/ibstack/lib/python3.12/site-packages/analysis.py"]
    assert SECRET not in json.dumps(carol.manifest(path))
    search = ["grep", "-rlE", '"(url|channel)": "http|http.*::', "/opt/ibstack/conda-meta"]
    addresses = carol.run("apptainer", "-q", "exec", path, *search, check=False)
    assert (addresses.returncode, addresses.stdout) == (1, "")


def test_the_same_command_again_does_nothing_until_a_file_changes(extended):
    carol, words, _, path = extended
    again = carol.ibstack(*words)
    assert (again.stdout.strip(), again.stderr.startswith("Up to date")) == (str(path), True)
    carol.write("analysis/src/analysis.py", "ANSWER_OF_CAROL = 43")
    assert interrupt(carol, " ".join(words), "Unpacking the image to extend") == 130
    assert carol.path("images", "path") == path


def assert_nothing_is_left(person):
    assert list(person.scratch.iterdir()) == []
    assert not person.store.exists()


def test_a_conflict_with_the_images_dask_fails_with_the_lines_that_matter(carol, site):
    error = carol.refused("build", "--from", "default", "--pip", "dask<2024", env=site, status=1)
    excerpt = [line for line in error.splitlines() if line.startswith("  | ")]
    assert "dask<2024" in excerpt[0] and len(excerpt) < 25
    assert "failed at: Adding Python packages" in error and "--dask" in error and "Log: " in error
    assert_nothing_is_left(carol)


def test_a_package_that_overwrites_ucx_is_refused(carol, site):
    overwrite = 'shared-data = {"src/stub" = "lib/ucx/libuct_ib.so.0"}'
    project = carol.project("overwriter", {"stub": "not a library"}, more=overwrite)
    error = carol.refused("build", "--from", "default", "--project", project, env=site, status=1)
    assert "a package has replaced files of the image's UCX" in error and "libuct_ib.so.0" in error
    assert_nothing_is_left(carol)


def test_a_package_that_breaks_the_runtime_fails_the_images_test(carol, site):
    project = carol.project("breaker", {"bokeh/__init__.py": "raise ImportError('broken on purpose')"})
    error = carol.refused("build", "--from", "default", "--project", project, env=site, status=1)
    assert "failed at: Testing the image" in error and "broken on purpose" in error
    assert_nothing_is_left(carol)


def test_the_sites_proxy_is_used_and_its_failure_is_explained(carol, site):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = site | dict.fromkeys(("http_proxy", "https_proxy"), proxy) | {"no_proxy": ""}
        error = carol.refused("build", "--from", "default", "--apt", "tree", env=variables, status=1)
    assert proxy.removeprefix("http://") in error and "a download failed" in error


@pytest.mark.parametrize(("user", "signal"), [(accounts.ALICE, "INT"), (accounts.CAROL, "TERM")])
def test_an_interrupted_build_leaves_no_image_file_or_process(place, site, user, signal):
    person = Person(user, place)
    arguments = "build --from default --apt cron --pip xarray --output out.sif"
    assert interrupt(person, arguments, "Adding Python", signal, site) == 130
    assert not list(person.folder.glob("*out.sif*"))
    assert_nothing_is_left(person)
    assert person.run("pgrep", "--uid", user, "--full", person.scratch, check=False).stdout == ""
