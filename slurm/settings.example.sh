# shellcheck shell=bash disable=SC2034
# The names that `ibstack submit` writes to a run's slurm/settings.sh. shellcheck reads this in its place.
workdir=. image=image.sif python=python scratch_root=/tmp grace=300 startup_timeout=600
contain=false copy_image=false gpu_image=false
container=(apptainer exec)
list_scheduler=(squeue) list_workers=(squeue) list_waiting=(squeue)
release=(scontrol update)
cancel_pending_workers=(scancel) cancel_workers=(scancel) cancel_clients=(scancel) cancel_scheduler=(scancel)
not_for_slurm='SLURM.+' slurm_needs=SLURM_CONF
declare -A exit_words=([other]='exited with status STATUS') cancel_endings=([other]='stopped cancelled it was cancelled')
folder_query=(nfs /usr --)
allocation='' allocation_hosts=(n1) allocation_room=(1) scheduler_is_here=false deadline=0
declare -A real_commands=([sbatch]=sbatch)
