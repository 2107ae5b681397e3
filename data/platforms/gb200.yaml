# Any GB200 NVL72 (4 GB200 on each Arm host). The variables of its network go in the cluster file's `env`.
gpu: GB200
gpus_per_node: 4
architecture: aarch64
nodes_per_domain: 18
env:
  # As Megatron-Bridge sets them, so that RDMA reaches a GPU through its link to the Grace CPU.
  NCCL_NET_GDR_LEVEL: PHB
  NCCL_NET_GDR_C2C: 1
  PMIX_MCA_gds: ^ds12
network_fix: >-
  The training image needs rdma-core for InfiniBand or RoCE, and its container the devices in /dev/infiniband. Check
  that `ibv_devinfo` lists them there, and NCCL_IB_HCA.
