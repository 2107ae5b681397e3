# AWS p6e-gb200.36xlarge (4 GB200 on an Arm host), with NVLink within an UltraServer and EFA between them.
extends: aws-p6-b200
gpu: GB200
gpus_per_node: 4
architecture: aarch64
nodes_per_domain: 18  # An UltraServer of 36 GPUs has 9: say so in the cluster file.
# From ParallelCluster's tests, which measured 719 within an UltraServer.
floor: {bandwidth: 650, mib: 1024}
# AWS publishes none. This is half of what a node's 1,600 Gbit/s can carry.
floor_across_domains: 100
