"""The login node: settings files, planning, Slurm, Apptainer and the image store. Never imports Dask."""
