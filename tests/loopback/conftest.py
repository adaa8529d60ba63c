import pytest

from tests.loopback.machine import running_machine


@pytest.fixture
def lab():
    """It has the name and the interface of tests/cluster's, so that a test can move between the tiers."""
    with running_machine() as machine:
        yield machine


@pytest.fixture
def alice(lab):
    return lab.session()
