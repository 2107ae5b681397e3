#!/bin/sh
# Usage: node.sh PART...   Prints what a node has, and runs DCGM. Needs no Python, which DCGM's image lacks.
have() { command -v "$1" >/dev/null 2>&1; }
fact() { sed "s/^/inventory $1 /"; }
# Each of its ranks would run alone. Of a script, ldd can't tell.
lacks_mpi() { libraries=$(ldd "$(command -v "$1")" 2>/dev/null) && ! echo "$libraries" | grep -q libmpi; }

gpus() {
    for tool in nvidia-smi dcgmi all_reduce_perf_mpi; do
        if have $tool; then echo "inventory tool $tool"; fi
    done
    if have all_reduce_perf && ! lacks_mpi all_reduce_perf; then echo 'inventory tool all_reduce_perf'; fi
    if have nvidia-smi; then
        nvidia-smi --query-gpu=uuid,name,driver_version,ecc.errors.uncorrected.volatile.total \
            --format=csv,noheader 2>&1 | fact gpu
        nvidia-smi --query-gpu=index,pcie.link.width.current,pcie.link.width.max,clocks_throttle_reasons.active \
            --format=csv,noheader 2>/dev/null | fact link
        nvidia-smi --query-remapped-rows=remapped_rows.pending,remapped_rows.failure \
            --format=csv,noheader 2>/dev/null | fact remap
        nvidia-smi nvlink --status 2>/dev/null |
            awk '/^GPU / { links[++gpus] = 0 } /Link [0-9]+: [0-9]/ { links[gpus]++ }
                END { for (gpu = 1; gpu <= gpus; gpu++) print gpu - 1 ", " links[gpu] }' | fact nvlinks
    fi
    echo 'inventory end gpus'
}

software() {
    library=$(PATH="$PATH:/sbin" ldconfig -p 2>/dev/null | sed -n 's/.*libnccl\.so\.2 .*=> //p' | head -n 1)
    if [ -n "$library" ]; then readlink -f "$library" | sed 's/.*\.so\.//' | fact nccl; fi
    if [ -r /sys/module/efa/version ]; then fact efa </sys/module/efa/version; fi
    if have mpirun; then mpirun --version 2>/dev/null | head -n 1 | fact mpi; fi
    { dmesg || journalctl --dmesg --quiet --no-pager; } 2>/dev/null |
        sed -n 's/.*NVRM: Xid ([^)]*): \([0-9]*\).*/\1/p' | sort -u | fact xid
}

# host ROOT: its network ports, shared mounts and local disks.
host() {
    for port in "$1"/sys/class/infiniband/*/ports/*; do
        [ -r "$port/state" ] || continue
        device=${port%/ports/*}
        echo "${device##*/}/${port##*/}, $(cat "$port/state"), $(cat "$port/rate" 2>/dev/null)" | fact port
    done
    # All at once and with a limit, since a look at a dead mount doesn't return.
    awk '$3 ~ /^(nfs4?|lustre|gpfs|beegfs|wekafs|ceph)$/ { print $2 }' "$1/proc/mounts" 2>/dev/null | sort -u | {
        while read -r mount; do
            (
                said=$(timeout -s KILL 10 stat -f "$(printf %b "$mount")" 2>&1 >/dev/null)
                case $?:$said in
                137:* | *Stale* | *'Input/output'* | *'ransport endpoint'* | *'No such device'*) state=stale ;;
                *) state=fine ;;
                esac
                printf '%s, %s\n' "$state" "$mount" | fact mount
            ) &
        done
        wait
    }
    for folder in "${TMPDIR:-/tmp}" "$PF_LOCAL_DISK"; do
        [ -d "$folder" ] || continue
        printf '%s, %s\n' "$(df -Pk "$folder" | awk 'NR == 2 { print $4 ", " $5 }')" "$folder" | fact disk
    done
}

# compute COMMAND...
compute() {
    output=$("$@" 2>&1) || printf '%s\n' "$output" | grep -E 'Error|error' | tail -n 1 | fact compute_error
    printf '%s\n' "$output" | grep '^inventory compute '
    return 0
}

# Succeeds if the diagnostic reached a host engine, whatever it found.
diagnose() {
    output=$(dcgmi diag -r "$1" 2>&1)
    code=$?
    case $code:$output in
    0:* | *'Successfully ran'*) return 0 ;;
    *'connect to host engine'* | *'establish a connection'*) return 1 ;;
    esac
}

dcgm() {
    if ! diagnose "$1" && have nv-hostengine; then
        nv-hostengine --no-daemon --pid "$PWD/engine-$PF_ELEMENT.pid" \
            --log-filename "$PWD/engine-$PF_ELEMENT.txt" &
        engine=$!
        trap 'kill $engine 2>/dev/null' EXIT
        tries=0
        until sleep 1 && diagnose "$1"; do
            tries=$((tries + 1))
            if [ $tries -ge 30 ] || ! kill -0 $engine 2>/dev/null; then break; fi
        done
    fi
    printf '%s\n' "$output"
    exit $code
}

echo 'inventory begin node.sh'
while [ $# -gt 0 ]; do
    part=$1
    shift
    case $part in
    gpus) gpus ;;
    software) software ;;
    host=*) host "${part#host=}" ;;
    compute) compute "$1" -m jobs.health.compute && shift ;;
    dcgm=*) dcgm "${part#dcgm=}" ;;
    esac
done
