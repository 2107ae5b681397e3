{partition: null, account: null, exclusive: true, gpus_per_task: null, gpus_per_node: 8, mem: 0, nodelist: null,
 job_name_prefix: nemo-, srun_args: [--no-container-mount-home]}
