# shellcheck shell=bash disable=SC2034
# The names that `ibstack submit` writes to a run's slurm/settings.sh. shellcheck reads this in its place.

# For container.sh.
python=python runtime=runtime.zip workdir=. image=image.sif image_sha256='' contain=false gpu_image=false spare_ucx=''
python_options=(-I) apptainer=(apptainer exec) binds=(--bind /data) bind_targets=(/data) linked_folders=(/archive)
network_types=nfs reserved_folders=/usr

# For the job scripts.
scratch_root=/tmp workers_folder=. grace=300 startup_timeout=600 copy_image=false scheduler_is_on_a_node=true
printed_mark='printed: ' not_for_slurm='SLURM.+' slurm_needs=SLURM_CONF thread_counts=(OMP_NUM_THREADS)
declare -A exit_words=([other]='exited with status STATUS') cancel_endings=([other]='stopped cancelled it was cancelled')
submit_scheduler=(sbatch) submit_clients=(sbatch) list_scheduler=(squeue) list_workers=(squeue) list_waiting=(squeue) release=(scontrol update)
cancel_pending_workers=(scancel) cancel_workers=(scancel) cancel_clients=(scancel) cancel_retry=(scancel) cancel_scheduler=(scancel)

# For unqueued.sh.
allocation='' allocation_hosts=(n1) allocation_room=(1) deadline=0 cancel_step=(scancel)
