# 2,560 workers on 20 nodes that each offer 256 hardware threads and 252 GB.
#   ibstack submit --config examples/2560-workers.yaml --partition NAME --account NAME --wait
workers: 2560
workers_per_node: 128
threads: 2
memory_per_worker: 1960MB   # 128 of these and the agent's 512 MiB come to just under 252 GB
min_workers: 2304           # begin once 18 of the 20 nodes are up
time: 2h
rdma: require
slurm:
  exclusive: true
scheduler:
  cpus: 4
  memory: 32GB
