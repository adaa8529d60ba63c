"""Decides when workers that are to leave may go, and what becomes of a task that their time limit cuts off. No I/O."""

from typing import Literal, NamedTuple

LAST_SECONDS = 4
_MOST_CUTS = 8


def must_stay(*, is_expiring: bool, holds_data: bool, has_taker: bool) -> bool:
    """With no other worker running, they work on: for their data's sake, or until their job's last seconds."""
    return not has_taker and (holds_data or is_expiring)


class JobTimeLeft(NamedTuple):
    time_limit: int
    most_time_left: float
    """Of the jobs that stay."""
    new_jobs_come: bool


class Interruption(NamedTuple):
    ran: float
    number: int
    """1 for the task's first."""
    late_by: float | None = None
    """If it was given a new job: how long after its worker it began."""


def after_interruption(cut: Interruption, outlook: JobTimeLeft) -> Literal["retry", "hold", "fail"]:
    """Begun again on whatever job is there, a long task could meet each limit in turn. So it is held for a new job."""
    limit = outlook.time_limit
    had_whole_job = cut.ran >= 0.98 * limit or (cut.late_by is not None and cut.late_by <= 5 + limit / 100)
    if had_whole_job or cut.number >= _MOST_CUTS:
        return "fail"
    may_fit = cut.number == 1 and outlook.most_time_left > max(min(2 * cut.ran, 0.9 * limit), 1.05 * cut.ran)
    return "hold" if outlook.new_jobs_come and cut.ran > limit / 10 and not may_fit else "retry"
