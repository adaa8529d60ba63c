"""ucx:// with no TCP at all, in the guest."""

from tests.lab.guest import GUEST_MARKS
from tests.verbs.conftest import two_cpu_guest  # noqa: F401
from tests.verbs.test_transfers import GIVING_WAY, SCATTER_AND_GATHER, assert_verify_names_verbs, run_over_verbs

# ruff: noqa: F811  (fixtures are imported)
pytestmark = GUEST_MARKS


def test_ucx_connects_through_rdmacm(two_cpu_guest):
    two_cpu_guest.as_root("echo 'ucx: {infiniband: true, rdmacm: true, tcp: false}' >>/work-here/ibstack.yaml")
    script = SCATTER_AND_GATHER + "    print(client.run_on_scheduler(lambda: __import__('os').environ['UCX_TLS']))\n"
    output = run_over_verbs(two_cpu_guest, script, "--protocol", "ucx", "--no-contain", *GIVING_WAY)
    assert_verify_names_verbs(two_cpu_guest)
    assert output == ["[True, True]", "rc,dc,sm,self"]
