"""ibstack.broadcast on the oldest Dask. tests/loopback has its main test."""

import pytest

from tests.lab import environments

pytestmark = pytest.mark.slow


def test_before_there_is_a_worker_on_the_oldest_dask(alice):
    alice.write(
        "late.py",
        """
        import hashlib, ibstack
        from distributed import Client
        client = Client()
        future = ibstack.broadcast(b"tide" * 2**22)
        sums = client.map(lambda n, data: hashlib.md5(data).digest(), range(8), data=future)
        print(set(client.gather(sums)) == {hashlib.md5(b"tide" * 2**22).digest()})
        """,
    )
    words = ["--python-env", environments.ocean(), "--protocol=tcp", "--adapt=0:2", "--workers-per-node=2"]
    assert alice.ibstack("run", *words, "late.py").stdout == "True\n"
