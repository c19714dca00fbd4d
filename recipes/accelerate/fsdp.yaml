# Weights, gradients and optimiser sharded over the GPUs. Pass --num_processes for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 2
mixed_precision: "no"
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT     # so that checkpoints hold a whole model
  fsdp_cpu_ram_efficient_loading: false     # each process keeps a whole copy to decode with
  fsdp_offload_params: false
