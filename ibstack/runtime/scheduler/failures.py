"""Counts the failures in a row of one pool's jobs, and remembers the nodes on which they could not start. No I/O."""

from collections import deque

from ibstack.runtime.scheduler.worker_jobs import Outcome, WorkerJob

_MOST_BAD_NODES = 64


class FailureStreak:
    def __init__(self, max_replacements: int):
        self._most = max_replacements
        self.length = 0
        self.has_given_up = False
        """A job went without a replacement, so growing would submit broken jobs without end."""
        self.bad_nodes: deque[str] = deque(maxlen=_MOST_BAD_NODES)
        self._last_host = ""

    def reset(self) -> None:
        self.length, self.has_given_up = 0, False

    def may_replace(self, job: WorkerJob, outcome: Outcome) -> bool:
        """Takes note of a job that has ended before its time."""
        if outcome.kind == "preempted":  # Neither the job nor its node is to blame.
            self.has_given_up |= not self._most
            return bool(self._most)
        if job.has_worked:
            self.reset()
        elif job.host and (not job.was_complete or job.host == self._last_host) and job.host not in self.bad_nodes:
            self.bad_nodes.append(job.host)
        self._last_host = job.host
        if outcome.kind == "hopeless":
            self.has_given_up = True
            return False
        return self.count_failure()

    def count_failure(self) -> bool:
        """Whether to try again."""
        self.length += 1
        self.has_given_up |= self.length > self._most
        return self.length <= self._most
