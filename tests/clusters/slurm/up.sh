#!/bin/bash
# Starts a real Slurm of several nodes, and an sshd, from one folder. Needs root.
#
#   [NODES=8] [ACCOUNTING=1] [MIN_JOB_AGE=300] [EXTRA_CONF=lines] [TOPOLOGY=lines] up.sh DIR
#   DIR/in squeue
#
# All of it lives in a network namespace that has only a loopback, so several can run at once and none
# can be reached from outside, except by `DIR/in socat - TCP:127.0.0.1:2222`.
set -euo pipefail
dir=$(realpath -m "${1:?a folder for the cluster}")
count=${NODES:-8}
PATH=$PATH:/usr/sbin
names=$(printf 'gpu-%02d\n' $(seq 0 $((count - 1))))

wait_for() {
  for _ in $(seq 1200); do "$@" >/dev/null 2>&1 && return; sleep .1; done
  echo "Gave up waiting for: $*" >&2
  exit 1
}

enter_namespace() {
  mkdir "$dir" "$dir"/{run,log,state,spool,dev,ssh,home,work}
  { echo "127.0.0.1 localhost $(hostname)"; printf '127.0.0.1 %s\n' $names; } >"$dir/hosts"
  # With 127.0.0.1 as the only address, Slurm's getaddrinfo() calls fail.
  setsid unshare -nm bash -ec 'ip link set lo up; ip addr add 127.0.0.2/8 dev lo
    mount --bind "$1/hosts" /etc/hosts; echo $$ >"$1/run/namespace.pid"; exec sleep infinity' \
    bash "$dir" </dev/null >"$dir/log/namespace.log" 2>&1 &
  wait_for test -s "$dir/run/namespace.pid"
  cat >"$dir/in" <<EOF
#!/bin/sh
exec nsenter -n -m -t $(cat "$dir/run/namespace.pid") --wd="\$PWD" env SLURM_CONF=$dir/slurm.conf "\$@"
EOF
  chmod +x "$dir/in"
  INSIDE=1 exec "$dir/in" bash "$(realpath "$0")" "$dir"
}

configure() {
  local nodes
  nodes=$(paste -sd, <<<"$names")
  for gpu in {0..7}; do ln -s /dev/null "$dir/dev/gpu$gpu"; done
  echo "NodeName=$nodes Name=gpu Type=a100 File=$dir/dev/gpu[0-7]" >"$dir/gres.conf"
  : >"$dir/plugstack.conf"
  echo "${TOPOLOGY:-}" >"$dir/topology.conf"
  cat >"$dir/slurm.conf" <<EOF
ClusterName=lab
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=6817
SlurmUser=root
SlurmdUser=root
AuthType=auth/munge
AuthInfo=socket=$dir/run/munge.sock,cred_expire=30
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool/%n
SlurmctldPidFile=$dir/run/slurmctld.pid
SlurmdPidFile=$dir/run/slurmd-%n.pid
SlurmctldLogFile=$dir/log/slurmctld.log
SlurmdLogFile=$dir/log/slurmd-%n.log
PlugStackConfig=$dir/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1000
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=1
SlurmdTimeout=60
MinJobAge=${MIN_JOB_AGE:-300}
KillWait=10
MessageTimeout=5
JobCompType=jobcomp/filetxt
JobCompLoc=$dir/log/jobcomp.txt
NodeName=$nodes NodeHostname=$nodes NodeAddr=$(sed 's/.*/127.0.0.1/' <<<"$names" | paste -sd,) Port=[7000-$((6999 + count))] CPUs=96 Sockets=2 CoresPerSocket=48 ThreadsPerCore=1 RealMemory=1000000 Gres=gpu:a100:8
PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=small Nodes=ALL MaxNodes=2 MaxTime=10 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
${TOPOLOGY:+TopologyPlugin=topology/$([[ $TOPOLOGY == Block* ]] && echo block || echo tree)}
${EXTRA_CONF:-}
EOF
}

start_munge() {
  (umask 077; head -c 1024 /dev/urandom >"$dir/munge.key")
  munged --force --key-file="$dir/munge.key" --socket="$dir/run/munge.sock" \
    --pid-file="$dir/run/munged.pid" --log-file="$dir/log/munged.log" --seed-file="$dir/munge.seed"
}

start_accounting() {
  local database=(--no-defaults --datadir="$dir/db" --user=root --innodb-log-file-size=8M
    --innodb-flush-log-at-trx-commit=0)
  local client=(mariadb --no-defaults -S "$dir/run/db.sock") password
  password=$(od -An -N12 -tx1 /dev/urandom | tr -d ' \n')
  mariadb-install-db "${database[@]}" --skip-test-db >"$dir/log/db-install.log" 2>&1
  setsid mariadbd "${database[@]}" --bind-address=127.0.0.1 --skip-name-resolve --socket="$dir/run/db.sock" \
    --pid-file="$dir/run/mariadb.pid" </dev/null >"$dir/log/db.log" 2>&1 &
  wait_for "${client[@]}" -e 'select 1'
  "${client[@]}" <<<"CREATE USER slurm@'127.0.0.1' IDENTIFIED BY '$password';
    GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1';"
  install -m 600 /dev/stdin "$dir/slurmdbd.conf" <<EOF
AuthType=auth/munge
AuthInfo=socket=$dir/run/munge.sock
DbdHost=localhost
DbdAddr=127.0.0.1
SlurmUser=root
PidFile=$dir/run/slurmdbd.pid
LogFile=$dir/log/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=slurm
StoragePass=$password
EOF
  cat >>"$dir/slurm.conf" <<EOF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePass=$dir/run/munge.sock
AccountingStorageTRES=gres/gpu
EOF
  slurmdbd
  wait_for sacctmgr -n list cluster
}

start_slurm() {
  slurmctld -c
  wait_for test -s "$dir/run/slurmctld.pid"
  for name in $names; do mkdir "$dir/spool/$name"; slurmd -N "$name"; done
}

start_sshd() {
  ssh-keygen -q -t ed25519 -N '' -f "$dir/ssh/host"
  ssh-keygen -q -t ed25519 -N '' -f "$dir/ssh/id"
  cp "$dir/ssh/id.pub" "$dir/ssh/authorized_keys"
  echo "[127.0.0.1]:2222 $(cut -d' ' -f1,2 "$dir/ssh/host.pub")" >"$dir/ssh/known_hosts"
  cat >"$dir/ssh/sshd_config" <<EOF
ListenAddress 127.0.0.1:2222
HostKey $dir/ssh/host
PidFile $dir/run/sshd.pid
AuthorizedKeysFile $dir/ssh/authorized_keys
StrictModes no
UsePAM no
PermitRootLogin prohibit-password
PasswordAuthentication no
KbdInteractiveAuthentication no
SetEnv SLURM_CONF=$dir/slurm.conf HOME=$dir/home
Subsystem sftp /usr/lib/openssh/sftp-server
EOF
  mkdir -p /run/sshd
  /usr/sbin/sshd -f "$dir/ssh/sshd_config" -E "$dir/log/sshd.log"
}

all_idle() { [ "$(sinfo -h -p gpu -N -o %t | grep -cx idle)" = "$count" ]; }

[ -n "${INSIDE:-}" ] || enter_namespace
configure
start_munge
[ "${ACCOUNTING:-1}" = 0 ] || start_accounting
start_slurm
start_sshd
wait_for all_idle
