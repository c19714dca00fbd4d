# Two CPU processes on one machine.
# accelerate starts several processes only under MULTI_GPU (MULTI_CPU wants MPI), so this hides the GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
gpu_ids: "-1,-1"
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
