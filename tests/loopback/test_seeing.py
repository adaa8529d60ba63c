"""status and logs. tests/cluster has the dashboard, which listens on every address."""

import json
import re

from tests.lab import faults
from tests.lab.cluster import eventually
from tests.lab.faults import nodes


def test_status_and_logs_of_a_live_run(alice):
    alice.ibstack("submit", *nodes(2), "--name", "seen", "--time", "30m")
    watching = alice.start("ibstack", "status", "--watch", "--json")
    following = alice.start("ibstack", "logs", "--follow", "--role", "workers", "--errors")
    host = faults.wait_for_workers(alice, 2)["nodes"][0]["host"]

    shown = alice.ibstack("status").stdout
    assert re.search(r"(?m)^Workers +2 of 2$", shown)
    assert re.search(r"(?m)^Time left +(2[6-9]|30)m", shown)
    assert re.search(rf"(?m)^{host} +127\.0\.0\.1 +1 +0 +.*on lo", shown)
    assert re.search(r"(?m)^seen +running +2/2 ", alice.ibstack("status", "--all").stdout)

    alice.client("""
        client.run(print, "plain words")
        client.run(print, "ValueError: bad words")
        client.run(print, "UCX  ERROR madvise(DONTFORK, addr=0x7f00, size=4096) failed: Cannot allocate memory")
        answer(0)
    """)
    assert following.stdout.readline().endswith("| ValueError: bad words\n")
    eventually(lambda: faults.read_state(alice)["clients"] == 0)

    def sources(*options):
        return {line.partition("|")[0] for line in alice.ibstack("logs", *options).stdout.splitlines()}

    assert sources() == {"scheduler", "workers-0-0", "workers-0-1"}
    assert sources("--role", "scheduler") == {"scheduler"}
    (source,) = sources("--node", host)
    assert f"{source}| plain words" in alice.ibstack("logs", "--node", host).stdout

    alice.ibstack("stop")
    states = [json.loads(line)["state"] for line in watching.communicate(timeout=60)[0].splitlines()]
    assert ("running" in states, states[-1]) == (True, "stopped")
    rest = following.stdout.read()
    assert following.communicate(timeout=60)[1] == ""
    assert "vm.max_map_count" in rest
    assert "plain words" not in rest
