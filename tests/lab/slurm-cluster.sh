#!/bin/bash
# A real Slurm cluster on one machine: a login node and $NODES compute nodes of $CPUS CPUs, each with eth0 and ib0.
# All of it lives in one pid, mount and network namespace, so `down` leaves nothing behind.
# Nodes have their own network and shared memory, but share the kernel, the process list and the files, /tmp included.
#   slurm-cluster.sh up | down | login USER COMMAND...
# With ADDRESS set, all nodes share this machine's network at that address, as the guest's one RDMA device needs.
# Needs root and Debian's slurm-wlm, munge, iproute2 and gcc.
set -euo pipefail
dir=${CLUSTER_DIR:?set CLUSTER_DIR to a scratch folder that other users can enter}
nodes=${NODES:-4} cpus=${CPUS:-128} address=${ADDRESS:-}
eager=${SCHEDULER_PARAMETERS-sched_interval=1,bf_interval=1,batch_sched_delay=0} # empty for Slurm's defaults

share_network() {
    { echo "127.0.0.1 localhost"; echo "$address login $(seq -s ' ' -f 'n%g' "$nodes")"; } >"$dir/hosts"
    mount --bind "$dir/hosts" /etc/hosts
}

make_network() {
    mount -t sysfs sysfs /sys
    ip link set lo up
    { echo "127.0.0.1 localhost"; echo "198.18.0.254 login"; for i in $(seq "$nodes"); do echo "198.18.0.$i n$i"; done; } >"$dir/hosts"
    echo "nameserver 127.0.0.1" >"$dir/resolv.conf"
    mount --bind "$dir/hosts" /etc/hosts
    mount --bind "$dir/resolv.conf" /etc/resolv.conf
    for i in $(seq "$nodes"); do ip netns add "n$i"; ip -n "n$i" link set lo up; done
    for network in eth0:198.18.0 ib0:198.19.0; do
        name=${network%:*} prefix=${network#*:}
        ip link add "$name" type bridge  # the bridge doubles as the login node's interface
        ip addr add "$prefix.254/24" dev "$name"
        ip link set "$name" up
        for i in $(seq "$nodes"); do
            ip link add "$name-n$i" type veth peer name "$name" netns "n$i"
            ip link set "$name-n$i" master "$name" up
            ip -n "n$i" addr add "$prefix.$i/24" dev "$name"
            ip -n "n$i" link set "$name" up
        done
    done
}

configure_slurm() {
    # slurmd 22.05 does not start without a cgroup plugin and has no "disabled": build one that does nothing.
    IFS=. read -r major minor patch < <(slurmd -V | grep -o '[0-9][0-9.]*')
    plugins=$(echo /usr/lib/*/slurm-wlm)
    { echo 'const char plugin_name[]="no-op", plugin_type[]="cgroup/none"; const unsigned plugin_version='"($major<<16)|($((10#$minor))<<8)|$patch;"
      nm -D --defined-only "$plugins/cgroup_v1.so" | awk '/ cgroup_p_/{print "long "$3"(){return 0;}"}'
    } | gcc -shared -fPIC -xc - -o "$dir/plugins/cgroup_none.so"
    echo "CgroupPlugin=cgroup/none" >"$dir/cgroup.conf"
    cat >"$dir/slurm.conf" <<CONF
ClusterName=lab
SlurmctldHost=login(${address:-198.18.0.254})
SlurmUser=root
PluginDir=$plugins:$dir/plugins
AuthInfo=socket=$dir/munge/socket
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
${eager:+SchedulerParameters=$eager}
NodeName=n[1-$nodes] Port=[7001-$((7000 + nodes))] CPUs=$cpus Sockets=2 CoresPerSocket=$((cpus / 2)) ThreadsPerCore=1 RealMemory=256000 Gres=gpu:a100:4
PartitionName=batch Nodes=ALL Default=YES MaxTime=120 State=UP
PartitionName=urgent Nodes=ALL MaxTime=120 State=UP PriorityTier=10
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
${EXTRA_CONF:-}
CONF
    # Slurm hands out GPUs as device files; these stand for ones with no driver behind them.
    for i in 0 1 2 3; do mknod -m 666 "/run/gpu$i" c 1 3; done
    echo "Name=gpu Type=a100 File=/run/gpu[0-3]" >"$dir/gres.conf"
}

run_daemons() {
    export SLURM_CONF=$dir/slurm.conf
    (umask 077; head -c 1024 /dev/urandom >"$dir/munge/key")
    munged --force --key-file="$dir/munge/key" --socket="$dir/munge/socket" --pid-file="$dir/munge/pid" \
        --log-file="$dir/log/munge.log" --seed-file="$dir/munge/seed"
    slurmctld -c
    for i in $(seq "$nodes"); do
        mkdir -p "$dir/spool/n$i"
        if [ -n "$address" ]; then enter=(unshare --mount); else enter=(ip netns exec "n$i"); fi
        "${enter[@]}" unshare --uts --ipc sh -c "hostname n$i; mount -t tmpfs shm /dev/shm; exec slurmd -N n$i"
    done
    until [ "$(sinfo -h -t idle -o %D 2>/dev/null)" = "$nodes" ]; do sleep 0.1; done
}

case ${1:-} in
up)
    rm -rf "$dir"/{state,spool,ready}
    mkdir -p "$dir"/{state,log,munge,spool,plugins}
    chmod 755 "$dir" "$dir/munge"
    if [ -n "$address" ]; then network=(); else network=(--net); fi
    setsid unshare --pid --fork --kill-child --mount-proc --mount --propagation private "${network[@]}" --uts \
        "$(readlink -f "$0")" init >"$dir/log/init.log" 2>&1 </dev/null &
    outer=$!
    for _ in $(seq 900); do
        pgrep -P "$outer" >"$dir/init.pid" && [ -e "$dir/ready" ] && exit 0
        kill -0 "$outer" 2>/dev/null || break
        sleep 0.1
    done
    cat "$dir"/log/*.log >&2
    exit 1 ;;
init)
    mount -t tmpfs -o mode=755 tmpfs /run
    hostname login
    # Without udev /dev/fuse is 0600, and users could not mount images. This namespace gets the usual 0666.
    mknod -m 666 /run/fuse c 10 229
    mount --bind /run/fuse /dev/fuse
    if [ -n "$address" ]; then share_network; else make_network; fi
    configure_slurm
    run_daemons
    touch "$dir/ready"
    while :; do sleep 3600 & wait $! || true; done ;;  # as pid 1, bash reaps orphans
login)
    user=$2
    exec nsenter -t "$(cat "$dir/init.pid")" -p -m -n -u setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups \
        env -C "$PWD" -i HOME="$(getent passwd "$user" | cut -d: -f6)" USER="$user" LANG=C.UTF-8 \
        PATH="${LAB_PATH:-$PATH}" SLURM_CONF="$dir/slurm.conf" "${@:3}" ;;
down)
    init=$(cat "$dir/init.pid")
    kill -KILL "$init"
    rm "$dir/init.pid"
    for _ in $(seq 100); do if [ -e "/proc/$init" ]; then sleep 0.1; fi; done ;;
*)
    echo "usage: $0 up | down | login USER COMMAND..." >&2
    exit 2 ;;
esac
