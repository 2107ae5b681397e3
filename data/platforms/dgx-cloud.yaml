# NVIDIA DGX Cloud's Slurm clusters, with InfiniBand.
gpu: A100
env:
  NCCL_TOPO_FILE: /cm/shared/etc/ndv4-topo.xml
  NCCL_SOCKET_IFNAME: eth0
  NCCL_IB_PCI_RELAXED_ORDERING: 1
  NCCL_PROTO: LL,LL128,Simple
  NCCL_ALGO: Tree,Ring,CollnetDirect,CollnetChain,NVLS
  NCCL_NVLS_ENABLE: 0
  TORCH_NCCL_AVOID_RECORD_STREAMS: 1
  CUDA_DEVICE_ORDER: PCI_BUS_ID
  MELLANOX_VISIBLE_DEVICES: all
  UCX_TLS: rc
  UCX_NET_DEVICES: mlx5_0:1,mlx5_1:1,mlx5_2:1,mlx5_3:1,mlx5_4:1,mlx5_5:1,mlx5_6:1,mlx5_7:1
  OMPI_MCA_coll_hcoll_enable: 0
  PMIX_MCA_gds: hash
  PMIX_MCA_psec: native
mounts: [/cm/shared]
network_fix: >-
  The training image needs rdma-core for InfiniBand, and its container the devices in /dev/infiniband. Check that
  `ibv_devinfo` lists them there, and NCCL_IB_HCA.
