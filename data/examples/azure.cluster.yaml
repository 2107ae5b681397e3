# Two ND A100 v4 nodes on Azure, made by NVIDIA's Nephele. First:
#   git clone --recursive https://github.com/NVIDIA/nephele.git ~/nephele
#   export ARM_CLIENT_ID=... ARM_CLIENT_SECRET=... ARM_TENANT_ID=... ARM_SUBSCRIPTION_ID=...
kind: slurm
provision:
  kind: nephele
  name: pretrain
  checkout: ~/nephele
  cloud: azure
  region: West US 2
  zone: "1"
  nodes: 2
workdir: /nfs/runs   # on the cluster's own machines: copy results off before a teardown
gpus_per_node: 8
exclusive: true
# Not `platform: azure`, which mounts a folder of Microsoft's HPC image. Nephele's nodes run plain Ubuntu.
env: {UCX_IB_PCI_RELAXED_ORDERING: auto, NCCL_IB_PCI_RELAXED_ORDERING: 2, NCCL_IB_TIMEOUT: 22}
container: {image: "nvcr.io/nvidia/pytorch:25.06-py3", mounts: [/nfs]}
