# Back-translation and distillation from the pivot, taught by a running average of the model.
extends: zs.yaml
model:
  config: {dropout: 0.0}          # the model is too small to overfit in this many steps
training:
  output_dir: runs/multi30k/best
  muon: true
  learning_rate: 4.0e-3
  alignment_start_step: 1300      # the trained directions must be good enough to teach
  back_translation_ratio: 1
  back_translation_teacher_share: 0.7
  distillation_ratio: 1
  distillation_teacher_share: 0.7
  teacher_average_steps: 300
  synthetic_reuse: 2
