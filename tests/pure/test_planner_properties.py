"""Whatever is asked of whatever site, the sbatch commands keep to both, or the request is refused."""

import math
from pathlib import Path

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from ibstack.core.errors import InputError
from ibstack.core.planning.resources import plan_resources
from ibstack.core.settings.sections import SlurmSettings
from ibstack.core.settings.spec import Spec
from ibstack.core.slurm import jobs
from ibstack.core.slurm.site import NodeShape, Partition, Quota, Site
from ibstack.core.units import GIB, MIB, slurm_bytes, slurm_seconds


def maybe(values):
    return st.none() | values


SHAPES = st.builds(
    NodeShape,
    count=st.integers(1, 4000),
    cpus=st.sampled_from([4, 20, 48, 96, 128, 256]),
    memory=st.integers(16_000, 1_000_000).map(lambda size: size * MIB),
    gpus=st.sampled_from([{}, {"a100": 4}, {"": 8}]),
)
PARTITIONS = st.builds(
    Partition,
    name=st.just("main"),
    is_default=st.just(True),
    max_time=maybe(st.sampled_from([7200, 86400])),
    max_nodes=maybe(st.integers(1, 500)),
    whole_nodes=st.booleans(),
    qos=st.just("normal"),
    shapes=st.lists(SHAPES, min_size=1, max_size=2).map(tuple),
)
SITES = st.builds(
    Site,
    partitions=st.fixed_dictionaries({"main": PARTITIONS}),
    array_limit=st.sampled_from([0, 7, 1001]),
    qos=st.fixed_dictionaries({"normal": st.builds(Quota, st.just("QOS"), max_submitted=maybe(st.integers(2, 200)))}),
)
SPECS = st.builds(
    Spec,
    workers=st.integers(1, 3000),
    workers_per_node=maybe(st.integers(1, 64)),
    threads=st.integers(1, 4),
    memory_per_worker=maybe(st.integers(128 * MIB, 8 * GIB)),
    time=st.integers(60, 10_000),
    nodes_per_job=maybe(st.integers(1, 16)),
    gpus_per_node=st.sampled_from([None, None, None, 3, 4]),
    slurm=st.builds(SlurmSettings, memory_request=st.sampled_from(["node", "cpu", "none"])),
)


@settings(max_examples=400)
@given(SPECS, SITES)
def test_a_plan_has_exactly_the_workers_and_keeps_to_every_limit(spec, site):
    try:
        plan = plan_resources(spec, site)
    except InputError as error:
        assert error.hint
        assume(False)
    partition, (group,) = site.partitions["main"], plan.groups
    on_nodes = [array.workers_on(node) for array in plan.arrays for node in range(array.nodes)]
    assert sum(on_nodes) == spec.workers
    assert 1 <= min(on_nodes) >= max(on_nodes) - 1
    assert max(on_nodes) <= (spec.gpus_per_node or spec.workers_per_node or math.inf)
    assert len(on_nodes) == math.ceil(spec.workers / group.workers_per_node)
    assert sum(array.tasks for array in plan.arrays) + 1 <= (site.qos["normal"].max_submitted or math.inf)
    assert spec.time <= plan.scheduler_time <= (partition.max_time or math.inf)

    for array in plan.arrays:
        words = jobs.array_request(spec.slurm, Path("/run"), "name", group, array).sbatch
        options = dict(word.split("=") for word in words if "=" in word)
        workers, cpus = array.workers_on(0), int(options["--cpus-per-task"])
        memory = slurm_bytes(options.get("--mem", "0")) + cpus * slurm_bytes(options.get("--mem-per-cpu", "0"))
        gpus = int(options.get("--gres", ":0").rpartition(":")[2])
        assert array.tasks <= max(site.array_limit, 1)
        assert int(options["--nodes"]) == int(options["--ntasks"]) <= (partition.max_nodes or math.inf)
        assert spec.time <= slurm_seconds(options["--time"]) <= (partition.max_time or math.inf)
        assert cpus == workers * (spec.threads + bool(spec.gpus_per_node))
        assert gpus == (array.workers_on(array.nodes - 1) if spec.gpus_per_node else 0)
        assert group.memory_per_worker == (spec.memory_per_worker or group.memory_per_worker)
        assert memory > workers * group.memory_per_worker if spec.slurm.memory_request != "none" else memory == 0
        assert any(s.cpus >= cpus and s.memory >= memory and sum(s.gpus.values()) >= gpus for s in partition.shapes)


@given(SHAPES, st.integers(1, 4), st.sampled_from(["node", "cpu"]), st.data())
def test_what_clearly_fits_is_not_refused_and_fills_its_nodes(shape, threads, how, data):
    assume(shape.count > 1 and shape.memory // shape.cpus > 256 * MIB)
    per_node = shape.cpus // threads
    workers = data.draw(st.integers(1, (shape.count - 1) * per_node))
    site = Site({"main": Partition("main", is_default=True, shapes=(shape,))})
    plan = plan_resources(Spec(workers=workers, threads=threads, slurm=SlurmSettings(memory_request=how)), site)
    assert plan.nodes == math.ceil(workers / per_node)
