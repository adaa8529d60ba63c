"""The dashboard in headless Chromium, through the tunnel that `ibstack dashboard` opens."""

import os
import pty
import re
import signal

from PIL import Image

from tests.lab import accounts, faults
from tests.lab.cluster import eventually, running_cluster
from tests.lab.ssh import ssh_server

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def test_page_shows_the_runs_tasks_through_the_tunnel(image):
    accounts.require("slurmctld", "chromium", "sshd")
    with running_cluster(image) as lab:
        alice = lab.session()
        alice.submit("--workers", "4", "--set", "scheduler.options=-wn1")
        with ssh_server(alice, "n1"):
            # The usual port is taken on the login node, by something that never answers.
            squatter = "import socket, time; held = socket.create_server(('127.0.0.1', 8787)); time.sleep(600)"
            alice.start("/usr/bin/python3", "-c", squatter)
            eventually(lambda: ":8787" in alice.run("ss", "-ltn").stdout)
            screen, terminal = pty.openpty()
            tunnel = alice.start("ibstack", "dashboard", stdout=terminal)
            with open(screen) as lines:
                url, port = re.search(r"(http://localhost:(\d+))/status", lines.readline()).groups()
                assert port != "8787"
                eventually(lambda: f":{port}" in alice.run("ss", "-ltn").stdout)

                def browse(*words):
                    # The lab's root opens it, and Chromium has no sandbox for root.
                    chromium = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run", *QUIET]
                    return lab.root.run(*chromium, f"--user-data-dir={lab.folder}/chromium", *words).stdout

                computation = faults.Computation(alice, 200)
                shot = lab.folder / "status.png"
                # Chromium takes its picture once a page has loaded, before the plots have data. The image delays that.
                page = lab.folder / "frame.html"
                frame = f'<iframe src="{url}/status" width="1360" height="740"></iframe>'
                page.write_text(f'{frame}<img src="http://127.0.0.1:8787/">')
                browse("--window-size=1400,900", "--timeout=20000", f"--screenshot={shot}", page.as_uri())
                workers = browse("--dump-dom", f"{url}/info/main/workers.html")
                os.killpg(tunnel.pid, signal.SIGKILL)
            os.close(terminal)
        computation.assert_right()
        picture = Image.open(shot).convert("RGB")
        if keep := os.environ.get("IBSTACK_TEST_SCREENSHOT"):
            picture.save(keep)
    assert set(re.findall(r">\s*(0\.0-\d)\s*<", workers)) == {"0.0-0", "0.0-1", "0.0-2", "0.0-3"}
    # Below the menu, only plots that have had data from the scheduler have any colour.
    colours = picture.crop((0, 100, *picture.size)).getcolors(2**24)
    assert sum(count for count, colour in colours if max(colour) - min(colour) > 60) > 5000
