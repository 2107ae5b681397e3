# Oracle Cloud's bare-metal A100 nodes, with RoCE. NCCL needs no topology file there.
gpu: A100
env:
  # The leading = asks for exact names, so that mlx5_1 doesn't match mlx5_13, which isn't on the RDMA network.
  NCCL_IB_HCA: "=mlx5_0,mlx5_5,mlx5_6,mlx5_7,mlx5_8,mlx5_1,mlx5_2,mlx5_3,mlx5_4,mlx5_9,mlx5_10,mlx5_11,mlx5_12,mlx5_14,mlx5_15,mlx5_16,mlx5_17"
  NCCL_IB_TC: 41
  NCCL_IB_SL: 0
  NCCL_IB_TIMEOUT: 22
  NCCL_IB_RETRY_CNT: 14
  RX_QUEUE_LEN: 8192
  IB_RX_QUEUE_LEN: 8192
  UCX_TLS: tcp
  UCX_NET_DEVICES: eth0
  OMPI_MCA_pml: ucx
  OMPI_MCA_btl: ^openib
# From NVIDIA's NeMo launcher.
floor: {bandwidth: 170, mib: 10240, algorithm: Ring}
network_fix: >-
  The training image needs rdma-core for RoCE, and its container the devices in /dev/infiniband. Check that
  `ibv_devinfo` lists them there, and NCCL_IB_HCA.
