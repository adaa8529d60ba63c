"""The lab's accounts, and what a tier needs of this machine."""

import fcntl
import os
import pwd
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = Path(os.environ.get("IBSTACK_TOOLS", "/opt/ibstack-tools"))
PATH = f"{TOOLS}/host/bin:{TOOLS}/apptainer/bin:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
ALICE, BOB, CAROL = "ibstack-alice", "ibstack-bob", "ibstack-carol"
# For quick work on the code: run the checkout on this image, and neither install nor build.
READY_IMAGE = os.environ.get("IBSTACK_TEST_IMAGE")
_SITE_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "ssl_cert_file", "pip_index_url", "conda_channel_alias")


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"this tier must run in CI: {reason}", pytrace=False)
    pytest.skip(reason)


def require(*programs):
    if os.geteuid() != 0:
        unavailable("the lab needs root")
    for program in programs:
        if not shutil.which(program, path=PATH):
            unavailable(f"{program} is not installed; scripts/test installs it")


@contextmanager
def one_process_at_a_time(purpose="lab"):
    """Tests of the cluster run side by side, each process with a lab of its own."""
    with open(TOOLS / f"{purpose}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@one_process_at_a_time()
def make_accounts():
    """Carol has no entry in /etc/subuid."""
    existing = {entry.pw_name for entry in pwd.getpwall()}
    for name in (ALICE, BOB, CAROL):
        if name not in existing:
            no_ids = ["-K", "SUB_UID_COUNT=0", "-K", "SUB_GID_COUNT=0"] if name == CAROL else []
            subprocess.run(["/usr/sbin/useradd", "--create-home", "--shell=/bin/bash", *no_ids, name], check=True)


def home(user):
    return Path(pwd.getpwnam(user).pw_dir)


def checkout_variables():
    """Under these the `ibstack` command runs the checkout's code, and so do its runs."""
    return {"PYTHONPATH": str(REPOSITORY)} if READY_IMAGE else {}


def as_user(user, *command, cwd=None, env=None, timeout=900, check=True):
    """Outside the cluster, where the package mirrors can be reached."""
    variables = {name: value for name, value in os.environ.items() if name.lower() in _SITE_VARIABLES}
    variables |= {"HOME": str(home(user)), "USER": user, "PATH": PATH, "LANG": "C.UTF-8"}
    variables |= checkout_variables() | (env or {})
    # As in the cluster, users need the /dev/fuse that udev would give them.
    prepare = (
        'd=$(mktemp -d); mount -t tmpfs fuse "$d"; mknod -m 666 "$d/fuse" c 10 229; mount --bind "$d/fuse" /dev/fuse; '
    )
    prepare += 'umount "$d"; rmdir "$d"; exec "$@"'
    become = ["setpriv", f"--reuid={user}", f"--regid={pwd.getpwnam(user).pw_gid}", "--init-groups"]
    words = ["unshare", "--mount", "sh", "-c", prepare, "sh", *become, *map(str, command)]
    return finish(subprocess.run(words, cwd=cwd or home(user), env=variables, timeout=timeout, **CAPTURE), check)


CAPTURE = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def finish(result, check):
    assert not check or result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def built_image():
    """Built by an ordinary user with the ordinary command, which does nothing if it is up to date."""
    if READY_IMAGE:
        return Path(READY_IMAGE)
    with one_process_at_a_time():
        return Path(as_user(ALICE, "ibstack", "build").stdout.strip())
