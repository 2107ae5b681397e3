# Two a2-ultragpu-8g nodes on Google Cloud, made by the Cluster Toolkit. Put in your project and zone.
# `pretrain-flows provision --cluster FILE --dry-run` shows the blueprint.
kind: slurm
provision:
  kind: gcp-toolkit
  name: pretrain
  project: my-project
  zone: us-central1-a
  machine_type: a2-ultragpu-8g
  nodes: 2
workdir: /home/shared/runs
gpus_per_node: 8   # with no container, the first run builds a venv with the image's own Python 3.13
exclusive: true
