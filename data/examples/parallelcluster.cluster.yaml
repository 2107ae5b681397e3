# Two p5.48xlarge on AWS ParallelCluster, with EFA and FSx for Lustre. Put in the zone that has your GPUs.
# `pretrain-flows provision --cluster FILE --dry-run` shows all that this creates.
kind: slurm
provision:
  kind: parallelcluster
  name: pretrain
  region: us-east-2
  zone: us-east-2a
  instance_type: p5.48xlarge
  nodes: 2
  ssh_from: 203.0.113.0/24                # put in your own network's addresses
  # capacity_reservation: cr-0123456789abcdef0
  # parent_ami: ami-0123456789abcdef0     # build the nodes' AMI on a Deep Learning AMI
  # import_path: s3://my-bucket/corpus    # appears in /fsx/import
workdir: /fsx/ubuntu/runs
gpus_per_node: 8
platform: aws-p5
build_image: {base: "nvcr.io/nvidia/pytorch:25.06-py3"}
container: {mounts: [/fsx]}
# ngc_key: block:ngc-key
