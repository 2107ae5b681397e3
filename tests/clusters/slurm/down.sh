#!/bin/bash
# Stops what up.sh started in DIR, by its pid files, and removes DIR.
dir=$(realpath -m "${1:?the folder of a cluster}")
[ -e "$dir/run/namespace.pid" ] || exit 0

alive() { [ -e "/proc/$1" ] && ! grep -q '^State:.Z' "/proc/$1/status" 2>/dev/null; }

stop() {
  local pids=() file pid
  for file in "$@"; do
    pid=$(cat "$file" 2>/dev/null) && [ -n "$pid" ] && alive "$pid" && kill "$pid" && pids+=("$pid")
  done
  for pid in "${pids[@]}"; do
    for _ in $(seq 100); do alive "$pid" || continue 2; sleep .1; done
    kill -9 "$pid"
  done
}

# Jobs go first, because a slurmstepd outlives its slurmd.
if timeout 10 "$dir/in" scontrol ping >/dev/null 2>&1; then
  "$dir/in" scancel --user=root
  for _ in $(seq 100); do [ -z "$("$dir/in" squeue -h)" ] && break; sleep .2; done
fi
stop "$dir"/run/{sshd,slurmd-*,slurmctld}.pid
stop "$dir"/run/slurmdbd.pid
stop "$dir"/run/{mariadb,munged,namespace}.pid
rm -rf "$dir"
