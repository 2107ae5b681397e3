# A cluster on this machine. Jobs really run, and only the GPU tools are simulated.
kind: mock
workdir: ./runs
nodes: 8  # node-00 to node-07

# faults:
#   - {node: node-03, kind: slow_link}  # Also gpu_memory, wrong_values and dcgm_down.
#   - {kind: dies, at_step: 12}  # Also hangs and preempted.
