"""Checks, from where the roles run, that a node's RDMA works. Jobs run them before they start; so does `doctor`."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from ibstack.core.errors import IbstackError
from ibstack.core.fabric import checks
from ibstack.core.fabric.checks import FAILED, RDMA_OFF, WARNING, Check, attempt
from ibstack.core.fabric.driver import check_pair, host_driver
from ibstack.core.fabric.ports import SYSFS
from ibstack.core.libraries import own_module
from ibstack.core.manifest import own_manifest
from ibstack.core.records import decode
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.ucx_search import NO_UCX, how_to_get_ucx

# Known faults fail at once. This only ends a hang, and must outlast a cold image on a busy node.
_PROBE_SECONDS = 120
_PROBE_FINDINGS = 3


def preflight(network: Network) -> list[str]:
    """Raises at the first failure, and returns the warnings."""
    spec, ports = network.policy.spec, network.policy.ports
    if network.policy.why_no_rdma.startswith(NO_UCX):
        return [f"Data goes by TLS, because {NO_UCX}. For RDMA, {how_to_get_ucx(spec)}"]
    if not ports:
        return []
    check_pair(host_driver(SYSFS), own_manifest())
    warnings = raise_on_failure(
        checks.locked_memory(spec, ports), checks.map_count(spec, ports), checks.queue_pairs(spec, ports)
    )
    return warnings + raise_on_failure(*try_devices(network))


def raise_on_failure(*findings: Check) -> list[str]:
    for check in findings:
        if check.status == FAILED:
            raise IbstackError(check.detail, check.hint)
    return [f"{check.detail} {check.hint[0].upper()}{check.hint[1:]}" for check in findings if check.status == WARNING]


def try_devices(network: Network) -> Iterator[Check]:
    yield (opening := attempt("devices", lambda: checks.open_devices(network.policy.ports)))
    if opening.status == FAILED:
        return
    devices = dict.fromkeys(port.device for port in network.policy.ports)
    # UCX would read a ucx.conf in the home or working folder.
    variables = os.environ | network.policy.variables(network.interface.name) | {"HOME": "/nonexistent"}
    command = [*own_module("ibstack.runtime.startup.verbs_probe"), *devices]
    try:
        probe = subprocess.run(
            command, cwd="/", env=variables, capture_output=True, timeout=_PROBE_SECONDS, check=False
        )
        output, errors, status = probe.stdout, probe.stderr, probe.returncode
        ending = f"crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
    except subprocess.TimeoutExpired as late:
        output, errors, ending = late.stdout or b"", late.stderr or b"", f"hung for {_PROBE_SECONDS} s"
    findings = [decode(Check, json.loads(line)) for line in output.splitlines()]
    if len(findings) < _PROBE_FINDINGS and not any(check.status == FAILED for check in findings):
        hint = f"show the job's log and `ibstack doctor --job` to your administrator, {RDMA_OFF}"
        findings.append(Check("UCX", FAILED, f"a trial transfer on {', '.join(devices)} {ending}.", hint))
    if findings[-1].status == FAILED:
        sys.stderr.write(errors.decode(errors="replace"))
    yield from findings
