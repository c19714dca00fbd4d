# The method that `init` picks for a checkpoint. It names no model: the others in this folder extend it.
model:
  freeze_embeddings: true
  # config: {dropout: 0.0}        # learns faster, if the run makes at most one pass over the data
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
  # retain: [it]                  # keeps a language without data of its own
evaluation:
  baseline: true                  # score the starting checkpoint too
decoding: {beams: 5, length_penalty: 1.0}
training:
  max_steps: 5000
  max_tokens_per_batch: 2000
  gradient_accumulation_steps: 2
  learning_rate: 1.0e-4
  warmup_steps: 300
  adam_beta2: 0.98
  save_total_limit: 2
  # With these, each of the two zero-shot directions gets as many batches as each of the four trained ones.
  distillation_ratio: 0.25
  back_translation_ratio: 0.25
  teacher_average_steps: 300      # one more copy of the weights that train
