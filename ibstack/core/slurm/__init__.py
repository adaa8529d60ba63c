"""Slurm as values: its command lines, its answers and a site's limits. Calls nothing."""
