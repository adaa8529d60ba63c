import pytest

from tests.lab import accounts
from tests.lab.guest import running_guest


@pytest.fixture(scope="session")
def booted_guest(image):
    accounts.require("qemu-system-x86_64", "slurmctld")
    with running_guest(image) as guest:
        yield guest


@pytest.fixture
def two_cpu_guest(image):
    """For ucx://, whose processes all spin: on one CPU a client would leave the scheduler no time to answer it."""
    accounts.require("qemu-system-x86_64", "slurmctld")
    with running_guest(image, cpus=2) as guest:
        yield guest


@pytest.fixture
def guest(booted_guest):
    yield booted_guest
    booted_guest.run("scancel", "--me")
