# What the recipes for large decoder-only models share. It names no model: they extend it.
model:
  lora: {r: 16, alpha: 32}        # merged on saving
data:
  root: data
  train:
    - {files: {en: train.en-de.en, de: train.en-de.de}}
    - {files: {en: train.en-fr.en, fr: train.en-fr.fr}}
  validation:
    - files: {en: valid.en, de: valid.de, fr: valid.fr}
  test:
    - files: {en: test.en, de: test.de, fr: test.fr}
  # retain: [it]                  # the checkpoint's other languages that must not be forgotten
evaluation:
  baseline: true                  # score the starting checkpoint too
decoding: {beams: 1}
training:
  max_steps: 2000
  max_tokens_per_batch: 2000      # prompts count
  gradient_accumulation_steps: 4
  activation_checkpointing: true
  learning_rate: 1.0e-4
  warmup_steps: 100
  save_total_limit: 2
  # These checkpoints translate from English already, so they can write the de↔fr pairs from the first step.
  back_translation_ratio: 0.25
  distillation_ratio: 0.25
