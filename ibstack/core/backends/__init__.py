"""Where a run's jobs go: the queue, steps of an allocation, or the calling host. They make commands, and run none."""
