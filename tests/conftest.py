import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.lab import accounts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_configure(config):
    meaning = "keeps a core busy for minutes, so the slow part runs it apart from tests that race a job's time limit"
    config.addinivalue_line("markers", f"heavy: {meaning}")


@pytest.fixture(autouse=True)
def signal_handlers_are_restored():
    """A command that a test calls in process ends by ignoring these, and later tests' children would inherit that."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture(scope="session")
def image():
    accounts.require("ibstack", "apptainer", "debootstrap", "newuidmap")
    accounts.make_accounts()
    path = accounts.built_image()
    os.chmod(accounts.home(accounts.ALICE), 0o755)
    return path


@pytest.fixture(scope="session")
def shared_data():
    """Public files from real sites, which are not part of the project."""
    folder = os.environ.get("IBSTACK_TEST_DATA") or accounts.REPOSITORY.parent / "shared/data"
    if not os.path.isdir(folder):
        pytest.skip("the public sample files are absent; set IBSTACK_TEST_DATA")
    return Path(folder)
