"""A real sshd inside the lab, run by a session's own user with keys made for the occasion."""

import os
import signal
from contextlib import contextmanager, suppress

from tests.lab import accounts
from tests.lab.cluster import eventually


@contextmanager
def ssh_server(session, host="login"):
    """Puts an `ssh` on the session's PATH that reaches it. Yields its log."""
    accounts.require("sshd", "ssh-keygen")
    key, log = session.folder / "key", session.folder / "sshd.log"
    session.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    session.variables["PATH"] = f"{session.folder}/bin:{session.lab.variables['PATH']}"
    variables = accounts.checkout_variables() | session.variables
    server = session.write(
        "sshd_config",
        f"""
        Port 2222
        HostKey {key}
        AuthorizedKeysFile {key}.pub
        PasswordAuthentication no
        StrictModes no
        PidFile none
        SetEnv SLURM_CONF={session.lab.folder}/slurm.conf {" ".join(f"{k}={v}" for k, v in variables.items())}
        """,
    )
    known = session.write("known_hosts", f"lab {key.with_suffix('.pub').read_text()}")
    options = f"-F none -p 2222 -i {key} -o BatchMode=yes -o HostKeyAlias=lab -o UserKnownHostsFile={known}"
    session.write("bin/ssh", f'#!/bin/bash\nexec /usr/bin/ssh {options} "$@"\n', 0o755)
    place = [] if host == "login" else ["srun", f"--nodelist={host}", "--job-name=other", "--mem=100"]
    process = session.start(*place, "/usr/sbin/sshd", "-D", "-f", server, "-E", log)
    try:
        eventually(lambda: session.run("ssh", host, "true", check=False).returncode == 0, 30)
        yield log
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
