"""A pytest plugin that runs the tests which the installed dask-jobqueue ships, with ibstack's classes in its own.

Its wheel lacks their fixtures, so those are here too.
"""

import asyncio
import inspect
import os

import dask_jobqueue
import dask_jobqueue.core
import pytest
from distributed.utils_test import cleanup, loop, loop_in_thread  # noqa: F401

import ibstack

FILES = ("test_slurm.py", "test_job.py", "test_jobqueue_core.py")
LEFT_OUT = {
    "test_different_interfaces_on_scheduler_and_workers": "It needs the aliases eth0:worker and eth0:scheduler of its own CI.",
    "test_forward_ip": "It wants the scheduler to listen on every address, and ibstack's listens on one.",
    "test_security": "It brings its own certificate, which is not in its wheel. Each run makes its own, and warns.",
    "test_security_temporary": "It wants the key in shared_temp_directory. The key stays in the run's directory.",
    "test_security_temporary_defaults": "It wants the key in the working folder. The key stays in the run's directory.",
    "test_slurm_runner": "Its script imports dask-jobqueue and writes to /shared_space. The runner's own test runs that script.",
    "test_worker_name_uses_cluster_name": "ibstack names workers by their node and place, and warns of variables in `name`.",
}
# These run with one of ibstack's safer defaults switched off.
SETTINGS = {
    "test_config_name_slurm_takes_custom_config": "check: false",  # Its partition does not exist.
    "test_header": "check: false",  # Likewise.
    "test_dashboard_link": "dashboard_secret: false",  # It wants no secret in the link.
    "test_job_script": "protocol: tcp",  # It looks for tcp:// in the script.
}

# The test that starts this plugin imports it too, for the lists above, and has to keep the real classes.
if os.environ.get("JOBQUEUE_TESTS_CLASS") == "ibstack":
    dask_jobqueue.SLURMCluster = dask_jobqueue.core.JobQueueCluster = ibstack.SLURMCluster


@pytest.fixture(autouse=True)
def site_settings(request, tmp_path_factory, monkeypatch):
    if text := SETTINGS.get(request.node.originalname):
        (file := tmp_path_factory.mktemp("site") / "site.yaml").write_text(text)
        monkeypatch.setenv("IBSTACK_SITE_CONFIG", str(file))


@pytest.fixture
def Cluster():
    return dask_jobqueue.SLURMCluster


@pytest.fixture
def EnvSpecificCluster():
    return dask_jobqueue.SLURMCluster


def _is_about_slurm(item):
    chosen = getattr(item, "callspec", None)
    if chosen:
        return chosen.params.get("Cluster") is dask_jobqueue.SLURMCluster
    return item.path.name == "test_slurm.py" or not {"Cluster", "EnvSpecificCluster"}.isdisjoint(item.fixturenames)


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_about_slurm, items)
    for item in items:
        if reason := LEFT_OUT.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    asyncio.run(
        pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters})
    )
    return True
