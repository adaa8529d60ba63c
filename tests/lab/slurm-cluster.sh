#!/bin/bash
# A real Slurm cluster on one machine: a login node and $NODES compute nodes of $CPUS CPUs, each with eth0 and ib0.
# All of it lives in one pid, mount and network namespace, so `down` leaves nothing behind.
# Nodes have their own network and shared memory, but share the kernel, the process list and the files, /tmp included.
#   slurm-cluster.sh up | down | login USER COMMAND...
# With ADDRESS set, all nodes share this machine's network at that address, as the guest's one RDMA device needs.
# SLURM_ROOT is another Debian's files (install_slurm in scripts/setup.sh), whose Slurm then runs. With it, ACCOUNTING=1 adds
# slurmdbd on MariaDB, and SECOND_CLUSTER=1 a cluster `other` on the same nodes and files, in $CLUSTER_DIR/other.
# HARDWARE replaces the nodes' lines of slurm.conf. CGROUPS=1 needs the guest. NFS_HOME is SERVER:EXPORT, for /nfs.
# Needs root and Debian's slurm-wlm, munge, iproute2 and gcc.
set -euo pipefail
dir=${CLUSTER_DIR:?set CLUSTER_DIR to a scratch folder that other users can enter}
nodes=${NODES:-4} cpus=${CPUS:-128} address=${ADDRESS:-}
eager=${SCHEDULER_PARAMETERS-sched_interval=1,bf_interval=1,batch_sched_delay=0} # empty for Slurm's defaults
plugins=$(echo /usr/lib/*/slurm-wlm)
# Each node is to have a cache of its own, as separate machines would.
mount_home=${NFS_HOME:+mount -t nfs -o nosharecache $NFS_HOME /nfs}
mount_home=${mount_home:-:}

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

take_other_slurm() {
    mount -t overlay -o "lowerdir=$SLURM_ROOT/usr:/usr" usr /usr
    mount --bind "$(echo "$SLURM_ROOT"/usr/lib/*/slurm-wlm)" "$plugins"
    hash -r
}

configure_cgroups() {
    if [ -n "${CGROUPS:-}" ]; then
        printf '%s\n' CgroupPlugin=cgroup/v2 IgnoreSystemd=yes Constrain{Cores,RAMSpace,SwapSpace,Devices}=yes >"$dir/cgroup.conf"
        tracking=cgroup tasks=cgroup,task/affinity
        return
    fi
    if [ -n "${SLURM_ROOT:-}" ]; then
        echo CgroupPlugin=disabled >"$dir/cgroup.conf"
        return
    fi
    # slurmd 22.05 does not start without a cgroup plugin and has no "disabled": build one that does nothing.
    IFS=. read -r major minor patch < <(slurmd -V | grep -o '[0-9][0-9.]*')
    { echo 'const char plugin_name[]="no-op", plugin_type[]="cgroup/none"; const unsigned plugin_version='"($major<<16)|($((10#$minor))<<8)|$patch;"
      nm -D --defined-only "$plugins/cgroup_v1.so" | awk '/ cgroup_p_/{print "long "$3"(){return 0;}"}'
    } | gcc -shared -fPIC -xc - -o "$dir/plugins/cgroup_none.so"
    echo "CgroupPlugin=cgroup/none" >"$dir/cgroup.conf"
}

configure_slurm() {
    local tracking=linuxproc tasks=none
    local hardware="NodeName=n[1-$nodes] Port=[7001-$((7000 + nodes))] CPUs=$cpus Sockets=2 CoresPerSocket=$((cpus / 2)) ThreadsPerCore=1"
    configure_cgroups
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
ProctrackType=proctrack/$tracking
TaskPlugin=task/$tasks
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
${eager:+SchedulerParameters=$eager}
${HARDWARE:-$hardware RealMemory=256000 Gres=gpu:a100:4}
PartitionName=batch Nodes=ALL Default=YES MaxTime=120 State=UP
PartitionName=urgent Nodes=ALL MaxTime=120 State=UP PriorityTier=10
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
GresTypes=gpu
${ACCOUNTING:+AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=login
AccountingStoragePass=$dir/munge/socket
AccountingStorageEnforce=associations,limits,qos
AccountingStorageTRES=gres/gpu}
${EXTRA_CONF:-}
CONF
    # Slurm hands out GPUs as device files; these stand for ones with no driver behind them.
    for i in 0 1 2 3; do mknod -m 666 "/run/gpu$i" c 240 "$i"; done
    echo "Name=gpu Type=a100 File=/run/gpu[0-3]" >"$dir/gres.conf"
}

run_accounting() {
    # Labs share /tmp, and MariaDB names its files there by its pid.
    TMPDIR=/run mariadb-install-db --no-defaults --user=root --datadir="$dir/state/db" --skip-test-db >"$dir/log/mariadb.log" 2>&1
    TMPDIR=/run mariadbd --no-defaults --user=root --datadir="$dir/state/db" --socket=/run/mariadb --bind-address=127.0.0.1 \
        --skip-grant-tables --innodb-flush-log-at-trx-commit=0 --debug-no-sync >>"$dir/log/mariadb.log" 2>&1 &
    until [ -S /run/mariadb ]; do sleep 0.1; done
    (umask 077; cat >"$dir/slurmdbd.conf") <<CONF
DbdHost=login
AuthInfo=socket=$dir/munge/socket
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
LogFile=$dir/log/slurmdbd.log
PidFile=$dir/slurmdbd.pid
PrivateData=accounts,jobs,usage,users
CONF
    slurmdbd
    until sacctmgr -i add cluster lab >/dev/null 2>&1; do sleep 0.2; done
    if [ -n "${SECOND_CLUSTER:-}" ]; then sacctmgr -i add cluster other; fi
    sacctmgr -i add account physics
    sacctmgr -i add user ibstack-alice,ibstack-bob,ibstack-carol account=physics
}

# run_cluster FOLDER, which holds its slurm.conf.
run_cluster() {
    export SLURM_CONF=$1/slurm.conf
    slurmctld -c
    for i in $(seq "$nodes"); do
        mkdir -p "$1/spool/n$i"
        if [ -n "$address" ]; then enter=(unshare --mount); else enter=(ip netns exec "n$i"); fi
        "${enter[@]}" unshare --uts --ipc sh -c "hostname n$i; mount -t tmpfs shm /dev/shm; $mount_home; exec slurmd -N n$i"
    done
    until [ "$(sinfo -h -p batch -t idle -o %D 2>/dev/null)" = "$nodes" ]; do sleep 0.1; done
}

run_second_cluster() {
    mkdir -p "$dir"/other/{state,log}
    cp "$dir"/{cgroup,gres}.conf "$dir/other"
    sed -E "s/^ClusterName=.*/ClusterName=other\nSlurmctldPort=6827/; s/Port=\[70(..)-70(..)/Port=[71\1-71\2/
        /Location|Dir=|File=/s|=$dir/|=$dir/other/|" "$dir/slurm.conf" >"$dir/other/slurm.conf"
    run_cluster "$dir/other"
}

run_daemons() {
    export SLURM_CONF=$dir/slurm.conf
    (umask 077; head -c 1024 /dev/urandom >"$dir/munge/key")
    munged --force --key-file="$dir/munge/key" --socket="$dir/munge/socket" --pid-file="$dir/munge/pid" \
        --log-file="$dir/log/munge.log" --seed-file="$dir/munge/seed"
    if [ -n "${ACCOUNTING:-}" ]; then run_accounting; fi
    run_cluster "$dir"
    if [ -n "${SECOND_CLUSTER:-}" ]; then run_second_cluster; fi
    eval "$mount_home"
}

case ${1:-} in
up)
    rm -rf "$dir"/{state,spool,ready}
    mkdir -p "$dir"/{state,log,munge,spool,plugins}
    chmod 755 "$dir" "$dir/munge"
    if [ -n "$address" ]; then spaces=(); else spaces=(--net); fi
    # slurmd refuses a cgroup tree with processes that it cannot see.
    if [ -z "${CGROUPS:-}" ]; then spaces+=(--pid --mount-proc); fi
    setsid unshare --fork --kill-child --mount --propagation private "${spaces[@]}" --uts \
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
    if [ -n "${SLURM_ROOT:-}" ]; then take_other_slurm; fi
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
