#!/bin/bash
{% for directive in directives %}
#SBATCH {{ directive }}
{% endfor %}

# On a node that lacks this folder, Slurm 22.05 ends the job with signal 53. Newer ones make an empty folder.
[ -e {{ job.folder }}/job.sh ] || kill -53 $$

{% include "task.sh" %}

{% if groups %}
groups=({{ groups }})
{% elif job.nodes > 1 %}
nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -sd,)
{% endif %}
deadline=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue -h -o %e \
  -j "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}" 2>/dev/null)}
[[ $deadline =~ ^[0-9]+$ ]] || deadline=0
export PF_STARTED=$(date +%s) PF_DEADLINE=$deadline PF_CPUS={% if job.resources.cpus %}{{ job.resources.cpus }}{% else %}$SLURM_CPUS_ON_NODE{% endif %}


{% if several_tasks %}
# srun gives the highest code, which is that of a task it killed for another's failure.
first_failure() {
  local how
  how=$(tail -c 1000000 "$1.log" | sed -nE 's/.*srun: error: [^ ]+: tasks? [0-9,-]+: //p' | head -1)
  case $how in
    "Exited with exit code "*) echo "${how##* }" ;;
    Aborted*) echo 134 ;;
    Bus*) echo 135 ;;
    Segmentation*) echo 139 ;;
    *) echo "$2" ;;
  esac
}

{% endif %}
{% if job.outlives_nodes %}
export PF_BATCH_HOST=$SLURMD_NODENAME
# A node that is frozen would keep the step, and so the whole allocation. scancel would read as someone's cancel.
(until [ -e over ]; do sleep 5; done; sleep 30; pkill -KILL -x -P $$ srun) >/dev/null 2>&1 &
watcher=$!
{% if job.nodes > 1 %}
# With --no-kill, Slurm lets the job run on when this node dies, with no log and no end. Two other nodes watch
# for that, and cancel it. So does a flow that polls it. A note keeps that from reading as someone's cancel.
guard='while sleep 10; do
  left=$(squeue -h -j "$1" -o %N) && left=$(scontrol show hostnames "$left") || continue
  echo "$left" | grep -qxF "$2" || { echo "$2" >host-lost; scancel "$1"; }
done'
for node in $(echo "$nodes" | tr , '\n' | grep -vxF "$SLURMD_NODENAME" | tail -n 2); do
  [[ ,$nodes, = *,$SLURMD_NODENAME,* ]] || break
  (srun --overlap --no-kill --job-name=guard --mpi=none --nodes=1 --ntasks=1 --nodelist="$node" \
    sh -c "$guard" sh "$SLURM_JOB_ID" "$SLURMD_NODENAME" </dev/null >/dev/null 2>&1 &)
done
{% endif %}

{% endif %}
away='srun: error: (Unable to (confirm|create) .*(contact|timed out)|Task launch .*(onnection|timed out))'

run_element() {
  local element=${elements[$1]} names address=127.0.0.1 ended= code
  IFS=, read -ra names <<<"$2"
  if [ ${#names[@]} -gt 1 ]; then
    # A node's name doesn't resolve everywhere, but its address does.
    address=$(scontrol show node "${names[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
  fi
  # The shell outlives Slurm's SIGTERM, so that the program has until SIGKILL to save its work.
  trap ended=1 TERM
  PF_ELEMENT=$element PF_NODELIST=$2 PF_NODES=${#names[@]} PF_MASTER_ADDR=${address:-${names[0]}} \
    PF_MASTER_PORT=$((20000 + (SLURM_JOB_ID * 131 + $1) % 10000)) \
    srun --nodes=${#names[@]} --ntasks=$((${#names[@]} * {{ job.tasks_per_node }})){% if groups %} --nodelist="$2"{% endif %} \
    {{ srun }} \
    "${task[@]}" >>"$element.log" 2>&1
  code=$?
{% if several_tasks %}
  [ $code = 0 ] || code=$(first_failure "$element" $code)
  # The first exit again, where a poll finds it however much the other nodes have printed since.
  [ $code = 0 ] || tail -c 1000000 "$element.log" | grep -m1 -oE 'srun: error: [^ ]+: tasks? [0-9,-]+: '
{% endif %}
{% if job.outlives_nodes %}
  kill $watcher 2>/dev/null
  # srun's own code is that of a task which the job has outlived.
  ls >/dev/null && [ -e over ] && read -r code <over
{% endif %}
  # The controller or a node was away when srun needed it: a transient failure, and not the program's error.
  [ $code != 0 ] && tail -n 20 "$element.log" | grep -Eq "$away" && code=75
  # Slurm may signal the program a moment before this shell.
  [ $code = 0 ] || [ -n "$ended" ] || sleep 1
  [ -n "$ended" ] || leave_exit_code "$element" $code
  return $code
}

{% if shared %}
trap : TERM
for index in "${!elements[@]}"; do run_element "$index" "${groups[index]}" & done
until wait; do :; done
{% elif groups %}
run_element 0 "${groups[0]}"
{% else %}
run_element "${SLURM_ARRAY_TASK_ID:-0}" {% if job.nodes > 1 %}"$nodes"{% else %}"$SLURMD_NODENAME"{% endif %}

{% endif %}
