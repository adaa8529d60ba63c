"""The scheduler's job: the run's state, its worker jobs, retirement and adapt."""
