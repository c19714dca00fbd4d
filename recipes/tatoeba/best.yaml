# Back-translation and distillation from the English side, taught by a running average of the model.
extends: zs.yaml
training:
  output_dir: runs/tatoeba/best
  back_translation_ratio: 1
  back_translation_teacher_share: 0.7
  distillation_ratio: 1
  distillation_teacher_share: 0.7
  teacher_average_steps: 200
  synthetic_reuse: 2
