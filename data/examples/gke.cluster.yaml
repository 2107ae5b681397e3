# Two a4-highgpu-8g nodes (8 B200 each) on GKE, made by the Cluster Toolkit. Put in your own values.
# `pretrain-flows provision --cluster FILE --dry-run` shows the blueprint.
kind: kubernetes
provision:
  kind: gke
  name: pretrain
  project: my-project
  zone: us-central1-b
  machine_type: a4-highgpu-8g   # or a3-ultragpu-8g (H200), or a4x-highgpu-4g (GB200)
  nodes: 2
  reservation: my-reservation   # or spot: true
  authorized_networks: [203.0.113.7/32]   # who may reach the control plane: this machine's public address
container:
  image: nvcr.io/nvidia/pytorch:25.06-py3
# ngc_key: env:NGC_API_KEY
helper_image: busybox:1.37
workdir: /shared/runs   # on the Filestore, which a teardown keeps
python: python3
