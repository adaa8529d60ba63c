# ibstack's settings for this folder. Flags beat them; `ibstack config --all` lists all.
format: 1
workers: 32                         # exactly this many processes
threads: 1                          # of each worker; a node has 128 CPUs
# memory_per_worker: 2GB            # default: its CPUs' share of the node's 250 GiB
time: 1h                            # partition batch allows 2h
# gpus_per_node: 4                  # for GPU workers, one a GPU
protocol: tls-ucx                   # keeps other users out, which ucx, the default with GPUs, does not
slurm:
  partition: batch                  # or urgent
  # account: NAME
# bind: [/scratch, /project]        # data folders that the workers need
# prologue: module load apptainer   # bash that each job runs first
