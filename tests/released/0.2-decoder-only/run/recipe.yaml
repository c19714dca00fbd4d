name: mine
model:
  name_or_path: start
  architecture: marian
  vocab_size: 32000
  config: {}
  encoder_tag: source
  languages: {qaa: Alpha, qab: Beta, qac: Gamma}
  new_languages: {}
  prompt: null
  lora: null
  freeze_embeddings: false
data:
  root: data
  train:
  - files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}
  - files: {qaa: train.qaa-qac.qaa, qac: train.qaa-qac.qac}
  validation: []
  test:
  - files: {qaa: test.qaa, qab: test.qab, qac: test.qac}
  monolingual: []
  zero_shot_directions: null
  join_on: null
  retain: []
  filters: {empty: true, max_tokens: 256, max_length_ratio: 3.0, untranslated: 
      true, duplicates: true, held_out: true, wrong_language: false}
  temperature: 1.0
  streaming: false
  workers: null
decoding: {beams: 2, length_penalty: 0.6, language_contrast: 0.0}
evaluation:
  baseline: false
  extra_metrics: {}
  validation_sentences: 200
  representation_sentences: 0
training: {output_dir: run, max_steps: 302, save_steps: 300, 
    max_tokens_per_batch: 300, learning_rate: 0.01, lr_scheduler_type: constant, 
    disable_tqdm: true}
