#!/bin/bash
# Runs on the login node, which has the internet, and not under Slurm.

{% include "task.sh" %}

# Of all who start this script, one gets past here.
mkdir started 2>/dev/null || exit 0
echo "$HOSTNAME $$" >runner
unset SLURMD_NODENAME
export PF_NODE=$HOSTNAME PF_CPUS={{ job.resources.cpus or 2 }}

run_element() {
  # In a process group of its own, so that all of it can be ended.
  set -m
  PF_ELEMENT=$1 nice "${task[@]}" >>"$1.log" 2>&1 &
  local group=$!
  set +m
  while kill -0 $group 2>/dev/null && [ ! -e cancelled ]; do sleep 0.2; done
  if [ -e cancelled ]; then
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
    sleep 0.2
  done
}

for element in "${elements[@]}"; do
  wait_for_fewer_than {{ parallel }}
  [ -e cancelled ] || run_element "$element" &
done
wait_for_fewer_than 1
touch finished
