# Oracle Cloud's BM.GPU.H100.8, with RoCE. The values are those of the health checks of Oracle's HPC stack.
gpu: H100
env:
  NCCL_IB_HCA: "=mlx5_0,mlx5_1,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_7,mlx5_8,mlx5_9,mlx5_10,mlx5_12,mlx5_13,mlx5_14,mlx5_15,mlx5_16,mlx5_17"
  NCCL_IB_GID_INDEX: 3
  NCCL_IB_TC: 41
  NCCL_IB_SL: 0
  NCCL_IB_TIMEOUT: 22
  NCCL_IB_QPS_PER_CONNECTION: 1
  NCCL_IB_SPLIT_DATA_ON_QPS: 0
  NCCL_CUMEM_ENABLE: 0
  NCCL_IGNORE_CPU_AFFINITY: 1
  NCCL_NET_PLUGIN: none
  NCCL_SOCKET_IFNAME: eth0
  RX_QUEUE_LEN: 8192
  IB_RX_QUEUE_LEN: 8192
  UCX_TLS: tcp
  UCX_NET_DEVICES: eth0
  OMPI_MCA_pml: ucx
  OMPI_MCA_coll: ^hcoll
# Oracle's figure is an average from 1 to 16 GiB, and so a lower bound at 16.
floor: {bandwidth: 440, mib: 16384}
network_fix: >-
  The training image needs rdma-core for RoCE, and its container the devices in /dev/infiniband. Check that
  `ibv_devinfo` lists them there, and NCCL_IB_HCA.
