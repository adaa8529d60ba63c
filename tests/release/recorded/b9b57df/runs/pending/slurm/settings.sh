workdir=/home/user
image=/shared/image.sif
python=/opt/ibstack/bin/python
scratch_root=/home/user/.scratch
grace=300
startup_timeout=600
contain=false
copy_image=false
gpu_image=false
container=(/shared/apptainer/bin/apptainer --quiet exec --cleanenv --no-eval --bind /home/user:/home/user --bind /home/user/.home/runs/pending:/home/user/.home/runs/pending --pwd /home/user)
list_scheduler=(squeue --user=ibstack-alice --name=pending.scheduler.b98eb874 --noheader --format=%F --states=PENDING,RUNNING,SUSPENDED,CONFIGURING)
list_workers=(squeue --user=ibstack-alice --name=pending.workers.b98eb874 --noheader --format=%F --states=RUNNING)
list_waiting=(squeue --user=ibstack-alice --name=pending.workers.b98eb874,pending.clients.b98eb874 --noheader --format=%F --states=PENDING)
release=(scontrol update)
cancel_pending_workers=(scancel --user=ibstack-alice --name=pending.workers.b98eb874 --state=PENDING)
cancel_workers=(scancel --user=ibstack-alice --name=pending.workers.b98eb874)
cancel_clients=(scancel --user=ibstack-alice --name=pending.clients.b98eb874)
cancel_scheduler=(scancel --user=ibstack-alice --name=pending.scheduler.b98eb874)
