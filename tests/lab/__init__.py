"""The test lab: a real Slurm cluster in namespaces, ordinary accounts, and a guest with a real verbs device."""
