# A DGX Cloud Slurm cluster. Put in your login node and user name, then run `pretrain-flows check`.
kind: slurm
ssh: {host: login.example.com, user: me}   # leave this line out on the login node
modules: [slurm]
workdir: /lustre/fs0/scratch/me/runs
partition: defq
gpus_per_node: 8
platform: dgx-cloud
container: {image: "nvcr.io/nvidia/pytorch:25.06-py3", runtime: pyxis}
ngc_key: env:NGC_API_KEY
