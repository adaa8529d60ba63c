"""The role of `ibstack doctor`: prints a NodeReport. Its argument is `job` on a compute node."""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from ibstack.core.errors import IbstackError
from ibstack.core.fabric.checks import FAILED, WARNING, Check
from ibstack.core.fabric.node_report import NodeReport, examine
from ibstack.core.manifest import is_in_image, own_manifest
from ibstack.core.run.directory import RunDirectory
from ibstack.core.settings.spec import Spec
from ibstack.runtime.diagnostics.gpu_checks import gpu_checks
from ibstack.runtime.gpu.devices import image_cuda
from ibstack.runtime.startup.network import Network
from ibstack.runtime.startup.preflight import try_devices
from ibstack.runtime.startup.ucx_search import how_to_get_ucx


def _try_rdma(spec: Spec) -> list[Check]:
    try:
        network = Network.resolve(spec, "workers")
    except IbstackError as error:  # RDMA is required, and there is no UCX.
        return [Check("UCX", FAILED, error.message, error.hint)]
    if network.policy.ports:
        return list(try_devices(network))
    return [Check("UCX", WARNING, f"{network.policy.why_no_rdma}, so data goes by TLS.", how_to_get_ucx(spec))]


def diagnose(spec: Spec, *, in_job: bool = False) -> NodeReport:
    report = examine(spec, own_manifest() if is_in_image() else None)
    if report.rdma_devices and not any(check.status == FAILED for check in report.checks):
        report.checks += _try_rdma(spec)
    if image_cuda():
        report.checks += gpu_checks(has_rdma=bool(report.rdma_devices), in_job=in_job and bool(spec.gpus_per_node))
    return report


def main(run: str, scratch: str, place: str = "") -> None:
    print(json.dumps(asdict(diagnose(RunDirectory(Path(run)).record.spec, in_job=place == "job"))))


if __name__ == "__main__":
    main(*sys.argv[1:])
