# A copy of the model on each GPU. Pass --num_processes for another number of GPUs.
# Precision is the recipe's: training.bf16 or training.fp16.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: all
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
