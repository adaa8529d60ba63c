import asyncio
from unittest.mock import Mock

from ibstack.core.slurm.jobs import Array
from ibstack.runtime.scheduler.actions import RetireJob
from ibstack.runtime.scheduler.retirement import Retirements
from ibstack.runtime.scheduler.worker_jobs import WorkerJob


def test_an_error_in_a_retirement_is_logged_and_its_job_is_handed_back(caplog):
    async def retire():
        retirements = Retirements(Mock(workers_on=Mock(side_effect=KeyError("lost"))), Mock())
        retirements.retire_job(RetireJob(job))
        await asyncio.sleep(0.01)
        return retirements.failed

    caplog.set_level("ERROR")  # A scheduler that closes in an earlier test silences every handler, pytest's too.
    job = WorkerJob(Array(0, "cpu", 1, 1, 1, "7"), 0)
    assert asyncio.run(retire()) == [job]
    assert "KeyError: 'lost'" in caplog.text
