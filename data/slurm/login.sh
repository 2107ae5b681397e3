#!/bin/bash
# Runs on the login node, which has the internet, and not under Slurm.

{% include "task.sh" %}

# The flow cancels by a file, or by this signal when the disk takes no file.
signalled=
trap signalled=1 USR1
is_cancelled() { [ -n "$signalled" ] || [ -e cancelled ]; }

# Of all who start this script, one gets past here.
mkdir started 2>/dev/null || exit 0
echo "$HOSTNAME $$" >runner
unset SLURMD_NODENAME
export PF_NODE=$HOSTNAME PF_CPUS={{ job.resources.cpus or 2 }}

run_element() {
  trap signalled=1 USR1
  # In a process group of its own, so that all of it can be ended.
  set -m
  PF_ELEMENT=$1 nice "${task[@]}" >>"$1.log" 2>&1 &
  local group=$!
  set +m
  while kill -0 $group 2>/dev/null && ! is_cancelled; do sleep 0.2; done
  if is_cancelled; then
    kill -TERM -- -$group
    for _ in {1..150}; do kill -0 $group 2>/dev/null && sleep 0.2; done
    kill -KILL -- -$group
  else
    wait $group
    leave_exit_code "$1" $?
  fi
}

wait_for_fewer_than() {
  # A flow that lands on another login node can't see this process, only this file's age.
  while [ "$(jobs -rp | wc -l)" -ge "$1" ]; do
    [ "$SECONDS" = "$beat" ] || touch runner
    beat=$SECONDS
    [ -z "$signalled" ] || kill -USR1 $(jobs -rp)
    sleep 0.2
  done
}

{% if after %}
after={{ after }}
is_ahead() {
  local pid
  read -r _ pid <"$after/runner" || { [ -d "$after" ] && [ ! -e "$after/cancelled" ]; return; }
  [ ! -e "$after/finished" ] && grep -qs job.sh "/proc/$pid/cmdline"
} 2>/dev/null
while is_ahead && ! is_cancelled; do
  touch runner
  sleep 1
done
! grep -qsx 0 "$after/0.exit" || touch cancelled

{% endif %}
for element in "${elements[@]}"; do
  wait_for_fewer_than {{ parallel }}
  is_cancelled && break
  run_element "$element" &
done
wait_for_fewer_than 1
[ -z "$signalled" ] || touch cancelled
touch finished
