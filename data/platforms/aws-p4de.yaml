# AWS p4de.24xlarge (8 A100 of 80 GB), with EFA. The container or the host needs libfabric and the aws-ofi-nccl plugin.
gpu: A100
env:
  FI_PROVIDER: efa
  # Newer NGC images choose Spectrum-X's plugin, which hides AWS's.
  NCCL_NET_PLUGIN: null
  FI_EFA_USE_DEVICE_RDMA: 1
  # EFA can deliver out of order, which corrupts the LL protocols under older plugins.
  NCCL_PROTO: simple
  PMIX_MCA_gds: ^ds12
  OMPI_MCA_pml: ^cm
  OMPI_MCA_btl: tcp,self
  OMPI_MCA_btl_tcp_if_exclude: lo,docker0
library_path:
  - /opt/amazon/efa/lib
  - /opt/amazon/efa/lib64
  - /opt/amazon/ofi-nccl/lib
  - /opt/aws-ofi-nccl/lib
  - /opt/amazon/aws-ofi-nccl/lib
# The plugin installs the file. A release that lacks it works out the topology by itself.
topology_files:
  - /opt/amazon/ofi-nccl/share/aws-ofi-nccl/xml/p4de-24xl-topo.xml
  - /opt/aws-ofi-nccl/share/aws-ofi-nccl/xml/p4de-24xl-topo.xml
# From NVIDIA's NeMo launcher, for p4d, whose network is the same.
floor: {bandwidth: 35, mib: 8192}
network_fix: >-
  The training image needs libfabric and aws-ofi-nccl for EFA. Set build_image.base in the cluster file and run
  the provision stage, which adds them to train.image too.
