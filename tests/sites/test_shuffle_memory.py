"""A rechunk of more than its jobs' memory, under the guest's cgroups, on a node with a disk and on one with none."""

import json

import pytest

from tests.lab import accounts
from tests.lab.accounts import ALICE, REPOSITORY
from tests.lab.guest import GUEST_MARKS, running_guest

pytestmark = GUEST_MARKS
JOB_MIB = 192
SITE = f"""
mount -t cgroup2 none /sys/fs/cgroup; cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control
for node in n1 n2; do mkdir $node; echo {JOB_MIB}M >$node/memory.max; done
chown {ALICE} cgroup.procs n?/cgroup.procs
truncate -s 2G /io/disk; mkfs.ext4 -q -O ^has_journal /io/disk; mkdir /disk /nfs; mount -o loop /io/disk /disk
mkdir -m 1777 /disk/scratch /disk/home
mount -t nfsd nfsd /proc/fs/nfsd; exportfs -o rw,async,fsid=0 198.18.0.1:/disk/home
rpc.mountd -N 3; rpc.nfsd -N 3 --grace-time 10 --lease-time 10; mount -t nfs 198.18.0.1:/ /nfs
"""
RECHUNK = """
import dask.array as da, ibstack, json, numpy
with ibstack.connect() as client:
    client.wait_for_workers(2)
    rows = da.broadcast_to(da.arange(64.0, chunks=1)[:, None], (64, 2**20))
    columns = rows.rechunk((64, 2**14), method="p2p", block_size_limit=1)
    sums = columns.map_blocks(lambda block: block.sum(1, keepdims=True), chunks=(64, 1), dtype="f8").compute()
    started = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.shuffles_started)
    print(json.dumps([bool((sums.T == numpy.arange(64) * 2**14).all()), started]))
"""


@pytest.fixture
def guest(image):
    accounts.require("qemu-system-x86_64", "rpc.nfsd")
    with running_guest(image) as running:
        yield running


def test_512_mib_pass_through_two_jobs_of_192(guest):
    """What the diskless node has no room for goes to the run's folder, which is on NFS."""
    guest.as_root(SITE)
    script = (REPOSITORY / "tests/verbs/forked_run.py").read_text()
    binds = ("--bind", "/disk,/nfs,/sys/fs/cgroup")
    result = guest.python("-c", script, RECHUNK, "/nfs", "/disk/scratch", "256", options=binds)
    assert json.loads(result.stdout) == [True, {"node": 1}]
    for node in ("n1", "n2"):
        events = dict(map(str.split, guest.as_root(f"cat /sys/fs/cgroup/{node}/memory.events").stdout.splitlines()))
        assert (int(events["max"]) > 0, events["oom_kill"]) == (True, "0")
