"""Calls Slurm's commands, and turns their answers into a Site."""
