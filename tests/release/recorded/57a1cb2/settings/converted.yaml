# Converted from the dask-jobqueue section 'slurm'. `ibstack config --all` lists every setting.
format: 1
workers: 4
workers_per_node: 4
threads: 2
memory_per_worker: 4GB
slurm:
  partition: batch
  qos: long
  options:
  - --mail-type=END
time: 1h30m
prologue:
- export YEAR=2025
resources:
  MEM: 2.0
scheduler:
  port: 8786
dask:
  distributed:
    worker:
      memory:
        target: 0.7
