# Try this file with: pretrain-flows check --cluster cluster.yaml
kind: slurm

# Leave this out on the login node. The host may be an alias from ~/.ssh/config.
ssh:
  host: login.example.com
  user: me
  # key_file: ~/.ssh/id_ed25519

workdir: /shared/me/runs  # On a disk that all nodes share.
partition: gpu
# account: my-team
gpus_per_node: {{ gpus }}  # 0 trains on CPUs.
{% if platform %}
platform: {{ platform }}  # Its GPUs, network variables, topology file and mounts.
{% endif %}

# With neither of these, the first run builds an environment in the workdir.
# python: /shared/me/venv/bin/python
# container: {image: "nvcr.io/nvidia/pytorch:25.06-py3", runtime: pyxis, mounts: [/shared]}

# modules: [slurm]  # Where the site needs `module add`.
# internet: login  # Where compute nodes have none.
# env: {NCCL_DEBUG: INFO}  # For all jobs. null unsets a variable.
