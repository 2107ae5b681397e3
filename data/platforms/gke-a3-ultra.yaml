# A3 Ultra (8 H200) on GKE. Pods mount the nodes' /home/kubernetes/bin/gib at /usr/local/gib.
extends: gcp-a3-ultra
env:
  # A pod of a one-node job has no RDMA device, and NCCL would stop if it had to use gIB.
  NCCL_NET: null
  NCCL_SOCKET_IFNAME: eth0
  GLOO_SOCKET_IFNAME: eth0
library_path: [/usr/local/gib/lib64, /usr/local/nvidia/lib64]
network_fix: >-
  NCCL didn't load Google's gIB plugin. Check that `volumes` has it at /usr/local/gib, and that `resource_claims`
  or `annotations` give the pods their RDMA devices.
