import pytest

from tests.lab import accounts
from tests.lab.cluster import running_cluster


@pytest.fixture(scope="session")
def lab(image):
    accounts.require("slurmctld", "slurmd", "munged", "gcc", "ip")
    with running_cluster(image) as cluster:
        yield cluster


@pytest.fixture
def alice(lab):
    yield lab.session()
    lab.clear()


@pytest.fixture
def bob(lab):
    yield lab.session(accounts.BOB)
    lab.clear()
