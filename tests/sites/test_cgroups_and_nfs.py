"""Slurm 24.11 in the guest, with cgroup v2's limits, and a home on NFS that has a quota.

The login node and each compute node mount it apart, with the default options, so each has a cache of its own.
"""

import json
import sys

import pytest

from tests.lab import accounts
from tests.lab.accounts import ALICE, REPOSITORY
from tests.lab.cluster import eventually, with_accounting
from tests.lab.guest import GUEST_MARKS, running_guest

pytestmark = GUEST_MARKS
SITE = """
mount -t cgroup2 none /sys/fs/cgroup; mkdir /sys/fs/cgroup/system.slice
for group in /sys/fs/cgroup{,/system.slice}; do echo +cpu +cpuset +memory >$group/cgroup.subtree_control; done
truncate -s 200M /dev/shm/disk; mkfs.ext4 -q -O quota /dev/shm/disk
mkdir /export /nfs /nfs2; mount -o loop,usrquota /dev/shm/disk /export
# To the server these mounts are one client, so it would never recall a delegation that it has given one of them.
echo 0 >/proc/sys/fs/leases-enable
mount -t nfsd nfsd /proc/fs/nfsd; exportfs -o rw,fsid=0,no_root_squash 198.18.0.1:/export
rpc.mountd -N 3; rpc.nfsd -N 3 --grace-time 10 --lease-time 10
for place in /nfs /nfs2; do mount -t nfs -o nosharecache 198.18.0.1:/ $place; done
"""
HARDWARE = "NodeName=n[1-3] Port=[7001-7003] CPUs=2 Sockets=1 CoresPerSocket=2 RealMemory=4000 Gres=gpu:a100:4"
LIMITS_AND_OOM = """
import json, os, numpy, distributed
def limits():
    group = "/sys/fs/cgroup" + open("/proc/self/cgroup").read().split("::")[1].strip().partition("/step_")[0]
    return [len(os.sched_getaffinity(0)), int(open(f"{group}/memory.max").read()) // 2**20]
client = distributed.Client()
total = client.submit(numpy.sum, client.scatter(numpy.arange(10**5))).result()
error = client.submit(numpy.ones, 2**28, key="large").exception()
print(json.dumps([int(total), client.submit(limits).result(), type(error).__name__]))
"""
FROM_TWO_HOSTS = """
from pathlib import Path
from ibstack.core.run.directory import RunDirectory
from ibstack.core.run.files import Ending
here, there = Path("/nfs/runs/x"), Path("/nfs2/runs/x")
here.mkdir(parents=True)
seen = [RunDirectory(there).ending()]
RunDirectory(here).end(Ending("stopped", "first"))
seen += [(there / "end.json").exists(), RunDirectory(there).ending().reason]
here.rename(here.with_name("old"))
here.mkdir()
print(seen + [(there / "end.json").exists(), RunDirectory(there).ending()])
"""


@pytest.fixture(scope="module")
def guest(image):
    accounts.require("qemu-system-x86_64", "rpc.nfsd", "setquota")
    slurm = with_accounting("trixie")["SLURM_ROOT"]
    # With cgroups, Slurm binds each job to real CPUs.
    with running_guest(image, SITE, "/nfs/alice", cpus=2) as running:
        running.start_slurm(NFS_HOME="198.18.0.1:/", CGROUPS=1, SLURM_ROOT=slurm, HARDWARE=HARDWARE)
        yield running


def test_what_nfs_has_cached_hides_no_file_and_shows_no_old_one(guest):
    """The plain look-ups, second and fourth, are stale."""
    guest.as_root(f"cat >/two.py <<'END'\n{FROM_TWO_HOSTS}\nEND")
    seen = guest.as_root(f"cd {REPOSITORY}; {sys.executable} -B - </two.py").stdout
    assert seen == "[None, False, 'first', True, None]\n"


def test_a_job_is_kept_from_gpus_that_it_has_not_asked_for(guest):
    assert "Operation not permitted" in guest.run("srun", "cat", "/run/gpu0", check=False).stderr


def test_the_main_job_the_oom_killer_and_a_full_quota(guest):
    settings = ["--dask=distributed.worker.memory.terminate=false", "--dask=distributed.scheduler.allowed-failures=0"]
    status = guest.ibstack_json("submit", "--wait", "--dashboard=off", "--memory-per-worker=500MiB", *settings)
    assert status["nodes"][0]["transport"] == "RDMA on rxe0:1"
    seen = guest.run("ibstack", "exec", "--", "python", "-c", LIMITS_AND_OOM).stdout
    assert json.loads(seen.splitlines()[-1]) == [sum(range(10**5)), [1, 500 + 512], "KilledWorker"]
    (death,) = eventually(lambda: guest.ibstack_json("report")["deaths"], 120)
    assert (death["task"], "OOM killer" in death["cause"]) == ("large", True)

    guest.as_root(f"setquota -u {ALICE} 0 1 0 0 /export")
    notes = " ".join(guest.ibstack_json("status")["notes"])
    assert ("ended by the kernel's OOM killer" in notes, "quota is full" in notes) == (True, True)
    assert "quota exceeded" in guest.run("ibstack", "scale", "2", check=False).stderr
    guest.run("ibstack", "stop")
    assert guest.run("squeue", "--noheader").stdout == ""
