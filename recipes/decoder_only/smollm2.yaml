# A trial that takes a few minutes of one processor core.
model:
  name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {r: 16, alpha: 32}
data:
  root: data                      # the files that benchmarks/tatoeba.py writes
  train:
    - {files: {de: train.de-en.de, en: train.de-en.en}}
    - {files: {en: train.en-fr.en, fr: train.en-fr.fr}}
  validation:
    - {files: {de: dev.de-en.de, en: dev.de-en.en}}
    - {files: {en: dev.en-fr.en, fr: dev.en-fr.fr}}
    - {files: {de: dev.de-fr.de, fr: dev.de-fr.fr}}
  test:
    - {files: {de: test.de-en.de, en: test.de-en.en}, lines: "0::44"}
    - {files: {en: test.en-fr.en, fr: test.en-fr.fr}, lines: "0::32"}
    - {files: {de: test.de-fr.de, fr: test.de-fr.fr}, lines: "0::13"}
evaluation: {representation_sentences: 0}
decoding: {beams: 1}
training:
  output_dir: runs/decoder_only/smollm2
  max_steps: 42
  max_tokens_per_batch: 700
  learning_rate: 1.0e-3
  warmup_steps: 3
  eval_strategy: "no"
  save_strategy: "no"
  # This checkpoint must learn to translate from English before it can teach.
  synthetic_start_step: 24
  back_translation_ratio: 0.25
  distillation_ratio: 0.25
