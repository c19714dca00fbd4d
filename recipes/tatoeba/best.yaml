# Six epochs of real pairs with marks for the form of address, and then back-translation and distillation.
extends: zs.yaml
training:
  output_dir: runs/tatoeba/best
  max_steps: 9300
  alignment_start_step: 7500      # the first stage ends here, and the rate starts to fall
  lr_scheduler_kwargs: {num_decay_steps: 1800, decay_type: linear}
  formality_ratio: 0.125
  back_translation_ratio: 1
  back_translation_teacher_share: 0.7
  distillation_ratio: 1
  distillation_teacher_share: 0.7
  teacher_average_steps: 200
  synthetic_beams: 4
  save_steps: 500
  eval_strategy: "no"
