workdir=/home/user
image=/shared/image.sif
python=/opt/ibstack/bin/python
scratch_root=/home/user/.scratch
grace=300
startup_timeout=600
contain=false
copy_image=false
gpu_image=false
container=(/shared/apptainer/bin/apptainer --quiet exec --cleanenv --no-eval --bind /home/user:/home/user --bind /home/user/.home/runs/stopped:/home/user/.home/runs/stopped --pwd /home/user)
list_scheduler=(squeue --user=ibstack-alice --name=stopped.scheduler.5ea4770c --noheader --format=%F --states=PENDING,RUNNING,SUSPENDED,CONFIGURING)
list_workers=(squeue --user=ibstack-alice --name=stopped.workers.5ea4770c --noheader --format=%F --states=RUNNING)
list_waiting=(squeue --user=ibstack-alice --name=stopped.workers.5ea4770c,stopped.clients.5ea4770c --noheader --format=%F --states=PENDING)
release=(scontrol update)
cancel_pending_workers=(scancel --user=ibstack-alice --name=stopped.workers.5ea4770c --state=PENDING)
cancel_workers=(scancel --user=ibstack-alice --name=stopped.workers.5ea4770c)
cancel_clients=(scancel --user=ibstack-alice --name=stopped.clients.5ea4770c)
cancel_scheduler=(scancel --user=ibstack-alice --name=stopped.scheduler.5ea4770c)
not_for_slurm='(SBATCH|SQUEUE|SCANCEL|SINFO|SCONTROL|SRUN|SLURM).+|(APPTAINER|SINGULARITY)ENV_.*|CUDA_VISIBLE_DEVICES|SHELLOPTS|BASHOPTS'
slurm_needs='SLURM_CONF|SLURM_CONF_SERVER|SLURM_JWT|SBATCH_WCKEY'
declare -A exit_words=([129]='died of signal 1 (Hangup)' [130]='died of signal 2 (Interrupt)' [131]='died of signal 3 (Quit)' [132]='died of signal 4 (Illegal instruction)' [133]='died of signal 5 (Trace/breakpoint trap)' [134]='died of signal 6 (Aborted)' [135]='died of signal 7 (Bus error)' [136]='died of signal 8 (Floating point exception)' [137]='was killed (signal 9); if it ran out of memory, raise scheduler.memory' [138]='died of signal 10 (User defined signal 1)' [139]='died of signal 11 (Segmentation fault)' [140]='died of signal 12 (User defined signal 2)' [141]='died of signal 13 (Broken pipe)' [142]='died of signal 14 (Alarm clock)' [143]='died of signal 15 (Terminated)' [144]='died of signal 16 (Stack fault)' [145]='died of signal 17 (Child exited)' [146]='died of signal 18 (Continued)' [147]='died of signal 19 (Stopped (signal))' [148]='died of signal 20 (Stopped)' [149]='died of signal 21 (Stopped (tty input))' [150]='died of signal 22 (Stopped (tty output))' [151]='died of signal 23 (Urgent I/O condition)' [152]='died of signal 24 (CPU time limit exceeded)' [153]='died of signal 25 (File size limit exceeded)' [154]='died of signal 26 (Virtual timer expired)' [155]='died of signal 27 (Profiling timer expired)' [156]='died of signal 28 (Window changed)' [157]='died of signal 29 (I/O possible)' [158]='died of signal 30 (Power failure)' [159]='died of signal 31 (Bad system call)' [126]='failed because its container did not start: its script exited with status STATUS' [127]='failed because its container did not start: its script exited with status STATUS' [255]='failed because its container did not start: its script exited with status STATUS' [prologue]='failed in its prologue: its script exited with status STATUS' [scratch]='failed while making its scratch folder: its script exited with status STATUS' [oom]='ran out of memory, and was ended by the kernel'"'"'s OOM killer; raise scheduler.memory' [other]='exited with status STATUS')
declare -A cancel_endings=([PREEMPTION]='failed scheduler-failed the scheduler'"'"'s job on HOST was pre-empted' ['JOB REQUEUE']='failed scheduler-failed the scheduler'"'"'s job on HOST was pre-empted' ['NODE FAILURE']='failed scheduler-failed the scheduler'"'"'s job lost its node, HOST' ['TIME LIMIT']='stopped time-limit the scheduler'"'"'s job reached its time limit' [other]='stopped cancelled the scheduler'"'"'s job was cancelled')
folder_query=('nfs4?|lustre|gpfs|beegfs|ceph|cifs|smb3|panfs|wekafs|dvs|afs|pvfs2|glusterfs|fuse\.(glusterfs|ceph-fuse|daos|juicefs|quobyte|moosefs)' '/(opt|run|usr|usr/local|var|var/lib)?|/(bin|boot|dev|etc|lib[^/]*|proc|sbin|sys|opt/ibstack|usr/(bin|include|lib[^/]*|sbin|share))(/.*)?' --)
