"""Whether this Dask's P2P has the private parts that the node's shuffle stands on. If not, Dask's own is used."""

import inspect
from functools import cache
from pkgutil import resolve_name

# Under distributed.shuffle: the parameters of each. A dataclass's are its fields.
_PARAMETERS = {
    "_core:ShuffleRun.add_partition": "data partition_id",
    "_core:ShuffleRun.barrier": "run_ids",
    "_core:ShuffleRun.get_output_partition": "partition_id key kwargs",
    "_core:ShuffleRunSpec": "spec worker_for span_id",
    "_core:ShuffleSpec.create_run_on_worker": "run_id span_id worker_for plugin",
    "_rechunk:ArrayRechunkSpec": "id disk new old",
    "_rechunk:rechunk_unpack": "id output_chunk barrier_run_id",
    "_scheduler_plugin:ShuffleSchedulerPlugin._clean_on_scheduler": "id stimulus_id",
    "_scheduler_plugin:ShuffleSchedulerPlugin._create": "shuffle_id key worker",
    "_scheduler_plugin:ShuffleSchedulerPlugin._fail_on_workers": "shuffle message",
    "_scheduler_plugin:ShuffleSchedulerPlugin._restart_shuffle": "id scheduler stimulus_id",
    "_scheduler_plugin:ShuffleSchedulerPlugin._set_restriction": "ts worker",
    "_scheduler_plugin:ShuffleSchedulerPlugin.barrier": "id run_id consistent",
    "_scheduler_plugin:ShuffleSchedulerPlugin.restrict_task": "id run_id key worker",
    "_shuffle:DataFrameShuffleSpec": "id disk npartitions column meta parts_out drop_column",
    "_shuffle:shuffle_unpack": "id output_partition barrier_run_id",
    "_worker_plugin:ShuffleWorkerPlugin.get_or_create_shuffle": "shuffle_id",
    "_worker_plugin:ShuffleWorkerPlugin.get_shuffle_run": "shuffle_id run_id",
    "_worker_plugin:_ShuffleRunManager.get_with_run_id": "shuffle_id run_id",
}


@cache
def shuffle_misfit() -> str:
    """The first difference, or nothing."""
    try:
        for name, expected in _PARAMETERS.items():
            parameters = inspect.signature(resolve_name(f"distributed.shuffle.{name}")).parameters
            if [parameter for parameter in parameters if parameter != "self"] != expected.split():
                return f"{name.partition(':')[2]} takes other arguments"
        resolve_name("ibstack.runtime.dask_internals.shuffle_scheduler:NodeShuffles")
    except (ImportError, AttributeError) as error:
        return str(error)
    return ""
