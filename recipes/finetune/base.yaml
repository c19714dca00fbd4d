# What the fine-tuning recipes share. It names no model: the others in this folder extend it.
data:
  root: data
  train:
    - {files: {en: train.en-de.en, de: train.en-de.de}}
    - {files: {en: train.en-fr.en, fr: train.en-fr.fr}}
  validation:
    - files: {en: valid.en, de: valid.de, fr: valid.fr}
  test:
    # Italian is not trained on. Its directions are scored as `retained`, which shows what fine-tuning cost them.
    - files: {en: test.en, de: test.de, fr: test.fr, it: test.it}
evaluation:
  baseline: true                  # score the starting checkpoint too
decoding: {beams: 5, length_penalty: 1.0}
training:
  max_steps: 5000
  max_tokens_per_batch: 2000
  gradient_accumulation_steps: 4
  learning_rate: 5.0e-5
  warmup_steps: 200
  adam_beta2: 0.98
  label_smoothing_factor: 0.1
  save_total_limit: 2
  # A pretrained model has had stage one, so all of this applies from the first step.
  # These settings come from small models trained from nothing. Their effect on a pretrained one has not been measured.
  ot_relative_weight: 1.0
  agreement_weight: 0.1
  agreement_fraction: 0.25
  # Synthetic pairs make a step about four times as long, and the teacher is one more copy of the model.
  # Set both ratios to 0 to do without them.
  back_translation_ratio: 1
  back_translation_teacher_share: 0.7
  distillation_ratio: 1
  distillation_teacher_share: 0.7
  teacher_average_steps: 300
  synthetic_reuse: 2
