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
list_scheduler=(squeue --user=ibstack-alice --name=stopped.scheduler.6c20258b --noheader --format=%F --states=PENDING,RUNNING,SUSPENDED,CONFIGURING)
list_workers=(squeue --user=ibstack-alice --name=stopped.workers.6c20258b --noheader --format=%F --states=RUNNING)
list_waiting=(squeue --user=ibstack-alice --name=stopped.workers.6c20258b,stopped.clients.6c20258b --noheader --format=%F --states=PENDING)
release=(scontrol update)
cancel_pending_workers=(scancel --user=ibstack-alice --name=stopped.workers.6c20258b --state=PENDING)
cancel_workers=(scancel --user=ibstack-alice --name=stopped.workers.6c20258b)
cancel_clients=(scancel --user=ibstack-alice --name=stopped.clients.6c20258b)
cancel_scheduler=(scancel --user=ibstack-alice --name=stopped.scheduler.6c20258b)
