cd {{ job.folder }} || exit
{{ sharing }}
[ ! -e {{ secrets_file }} ] || . ./{{ secrets_file }}
{% for variable in exported %}
export {{ variable }}
{% endfor %}

# Runs in each process, inside the container. It ends in exec, because Slurm signals only a task's first process.
place='
cd "$PF_FOLDER" || exit
export PF_NODE="${SLURMD_NODENAME:-$PF_NODE}" PF_NODE_RANK=0
for node in $(echo "$PF_NODELIST" | tr , " "); do
  [ "$node" = "$PF_NODE" ] && break
  PF_NODE_RANK=$((PF_NODE_RANK + 1))
done
{% if job.tasks_per_node > 1 %}
export PF_LOCAL_RANK="$SLURM_LOCALID"
{% endif %}
{% if python_path %}
export PYTHONPATH="$PF_PYTHON_PATH${PYTHONPATH:+:$PYTHONPATH}"
{% endif %}
{% if library_path %}
export LD_LIBRARY_PATH="$PF_LIBRARY_PATH${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
{% endif %}
{% if topology_files %}
for file in $PF_TOPOLOGY_FILES; do
  [ -e "$file" ] && export NCCL_TOPO_FILE="$file" && break
done
{% endif %}
exec "$@"'

# Variables are set inside the container, where an image's own would otherwise win.
task=(
{% if launcher %}
  {{ launcher }}
{% endif %}
  env
{% for name in unset %}
  -u {{ name }}
{% endfor %}
  PF_FOLDER={{ job.folder }}
  PF_GPUS={{ job.gpus }}
{% if python_path %}
  PF_PYTHON_PATH={{ python_path }}
{% endif %}
{% if library_path %}
  PF_LIBRARY_PATH={{ library_path }}
{% endif %}
{% if topology_files %}
  PF_TOPOLOGY_FILES={{ topology_files | join(" ") }}
{% endif %}
{% for variable in variables %}
  {{ variable }}
{% endfor %}
  /bin/sh -c "$place" sh
  {{ command }}
)
elements=({{ job.elements }})

leave_exit_code() { echo "$2" >".$1.exit" && mv ".$1.exit" "$1.exit"; }
