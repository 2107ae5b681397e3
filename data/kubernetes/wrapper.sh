# The first process of every job's pod: sh wrapper.sh COMMAND...
# It runs the command at most once, unless that is a service or outlives its nodes, and leaves its log and
# exit code on the volume.
# Beside this file it finds `elements`, an array's element at each index, and keeps
# what Kubernetes forgets when a pod is deleted:
#   <element>.<rank>.claim   the node and address of the pod that took this place
#   <element>.first          the first thing that went wrong, on any of the element's nodes
# Of its own exit codes, 124 says that it had nothing to do, and 125 that it can't use the volume.
state=${0%/*}
cd "$state/.." || exit 125

word() { shift "$(($1 + 1))"; echo "$1"; }
once() (set -C; echo "$2" >"$1") 2>/dev/null
note() {
  # What happens to one pod ends no job that outlives its nodes, once its program has shown that it runs.
  if [ -n "$PF_OUTLIVES" ] && [ -e rounds/0000.json ] && [ "$1" != timed_out ]; then return; fi
  once "$state/$PF_ELEMENT.first" "$1 $PF_NODE"
}
later() ( (sleep "$1"; kill "-$2" $$) & )
# Listing a folder makes an NFS client drop what it remembers of missing files.
count() { ls "$1" | grep -c "^$PF_ELEMENT\.$2\$"; }
oom_kills() { cat /sys/fs/cgroup/memory.events /sys/fs/cgroup/memory/memory.oom_control 2>/dev/null | grep '^oom_kill '; }

take_place() {
  # An Indexed Job numbers its pods in the first variable, and Kubeflow in the second.
  index=${JOB_COMPLETION_INDEX:-$RANK}
  unset RANK WORLD_SIZE MASTER_ADDR MASTER_PORT PET_NNODES PET_NODE_RANK PET_NPROC_PER_NODE PET_MASTER_ADDR PET_MASTER_PORT
  if [ "$PF_NODES" = 1 ]; then
    PF_ELEMENT=${PF_ELEMENTS:-$(word "$index" $(cat "$state/elements"))} PF_NODE_RANK=0 own=$PF_ELEMENT
    # The last word is there so that a file that was cut never passes for another element.
    [ -n "$PF_ELEMENTS" ] || grep -q ' end$' "$state/elements" || { echo "$state/elements is damaged."; exit 125; }
  else
    PF_ELEMENT=$PF_ELEMENTS PF_NODE_RANK=$index rank=0
    for node in $PF_PINNED; do
      [ "$node" != "$PF_NODE" ] || PF_NODE_RANK=$rank
      rank=$((rank + 1))
    done
    own=$PF_ELEMENT.$PF_NODE_RANK
  fi
  export PF_ELEMENT PF_NODE_RANK
  [ ! -e "$state/cancelled" ] && [ ! -e "$state/cleaned" ] || exit 124
  trap 'note stopped; exit 143' TERM
  claim=$state/$PF_ELEMENT.$PF_NODE_RANK.claim
  [ -z "$PF_SERVICE" ] || rm -f "$claim" "$state/$PF_ELEMENT.first" "$state/$own.code" "$own.exit"
  if [ -n "$PF_OUTLIVES" ] && [ -e "$claim" ]; then
    # It takes a lost pod's place, and stands by.
    [ "$(count "$state" first)" = 0 ] && ! ls | grep -qx over || exit 0
    rm -f "$state/$own.code" "$own.exit"
    echo "$PF_NODE $PF_POD_IP" >"$claim.new" && mv "$claim.new" "$claim" || exit 125
    return
  fi
  if [ -e "$claim" ]; then
    note replaced
    echo "Another pod has run this already."
    exit 124
  fi
  (set -C; echo "$PF_NODE $PF_POD_IP" >"$claim") || exit 125
}

# Until every node has a file of this kind. Fails once any of them has.
await_peers() {
  until [ "$(count "$1" "[0-9]*\.$2")" -ge "$PF_NODES" ]; do
    [ "$(count "$state" first)" = 0 ] || return 1
    sleep 1 & wait $!
  done
}

set_variables() {
  # Its address, not its name: DNS learns a new pod late, and remembers a miss for up to 30 s.
  until read -r _ PF_MASTER_ADDR <"$state/$PF_ELEMENT.0.claim"; do sleep 1; done
  export PF_MASTER_ADDR
  [ -z "$PF_PYTHON_PATH" ] || export PYTHONPATH="$PF_PYTHON_PATH${PYTHONPATH:+:$PYTHONPATH}"
  [ -z "$PF_LIBRARY_PATH" ] || export LD_LIBRARY_PATH="$PF_LIBRARY_PATH${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
  for file in $PF_TOPOLOGY_FILES; do
    [ ! -e "$file" ] || { export NCCL_TOPO_FILE="$file"; break; }
  done
  [ -z "$PF_UNSET" ] || unset $PF_UNSET
  # Counted from here, since Kubernetes' own deadline also counts the wait for a node.
  export PF_STARTED="$(date +%s)"
  [ "$PF_TIME_LIMIT" = 0 ] || export PF_DEADLINE=$(($(date +%s) + PF_TIME_LIMIT))
}

run_task() {
  trap : TERM
  [ "$PF_TASKS" = 1 ] || export PF_LOCAL_RANK="$task"
  (exec "$@" >>"$own.log" 2>&1) && exit
  code=$?
  [ "$(oom_kills)" = "$oom_kills_before" ] || note out_of_memory
  note "exited:$code"
  once "$state/$own.code" "$code"
  kill -USR1 $$
  exit "$code"
}

end_tasks() {
  trap '' TERM USR1
  kill -TERM 0
  later "$PF_GRACE" USR2
}

# The container's other processes end with this one.
leave() {
  [ -z "$stopped" ] || exit 143
  code=0
  [ -z "$failed" ] || read -r code <"$state/$own.code" || code=137
  echo "$code" >".$own.exit" && mv ".$own.exit" "$own.exit"
  # Kubeflow deletes the workers as soon as the master succeeds.
  [ "$code" != 0 ] || [ -z "$PF_MASTER_LEAVES_LAST" ] || [ "$index" != 0 ] || await_peers . exit || exit 124
  exit "$code"
}

stopped='' failed='' pids='' task=0
take_place
# A node that started alone would give up at the rendezvous while its peers wait for room.
[ "$PF_NODES" = 1 ] || await_peers "$state" claim || exit 124
set_variables
true >>"$own.log" || exit 125
(tail -n +1 -f "$own.log" &) # For `kubectl logs`.
oom_kills_before=$(oom_kills)

trap 'stopped=1; note stopped; end_tasks' TERM
trap 'stopped=1; note timed_out; end_tasks' ALRM
trap 'failed=1; end_tasks' USR1
trap leave USR2
[ "$PF_TIME_LIMIT" = 0 ] || later "$PF_TIME_LIMIT" ALRM
# A program that is frozen would keep its GPUs after the others have ended the job.
[ -z "$PF_OUTLIVES" ] || ( (until [ -e over ]; do sleep 5; done; sleep 30; kill -USR2 $$) & )
while [ "$task" -lt "$PF_TASKS" ] && [ -z "$stopped$failed" ]; do
  run_task "$@" &
  pids="$pids $!" task=$((task + 1))
done
for pid in $pids; do wait "$pid" || failed=1; done
until wait; do :; done
leave
