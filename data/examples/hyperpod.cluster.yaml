# Two ml.g5.48xlarge on SageMaker HyperPod, with FSx for Lustre. Put in the zone that has your quota.
# `pretrain-flows provision --cluster FILE --dry-run` shows all that this creates.
kind: slurm
provision:
  kind: hyperpod
  name: pretrain
  region: us-east-1
  zone: use1-az4
  instance_type: ml.g5.48xlarge
  nodes: 2
  # faulty_nodes: replace                 # or reboot
workdir: /fsx/ubuntu/runs
gpus_per_node: 8
# Whole nodes, which works whether or not the cluster's Slurm counts GPUs.
gpu_request: none
exclusive: true
platform: aws-g5
build_image: {base: "nvcr.io/nvidia/pytorch:25.06-py3"}
container: {mounts: [/fsx]}
# ngc_key: block:ngc-key
