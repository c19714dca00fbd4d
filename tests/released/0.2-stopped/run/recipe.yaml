name: mine
model:
  name_or_path: null
  architecture: marian
  vocab_size: 200
  config: {d_model: 16, encoder_layers: 1, decoder_layers: 1, encoder_ffn_dim: 
      32, decoder_ffn_dim: 32, encoder_attention_heads: 2, 
      decoder_attention_heads: 2, init_std: 0.1, max_position_embeddings: 64}
  encoder_tag: source
  languages: {}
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
decoding: {beams: 5, length_penalty: 0.6, language_contrast: 0.0}
evaluation:
  baseline: false
  extra_metrics: {}
  validation_sentences: 200
  representation_sentences: 0
training: {output_dir: run, max_steps: 310, max_tokens_per_batch: 300, 
    learning_rate: 0.01, lr_scheduler_type: constant, alignment_start_step: 300, 
    back_translation_ratio: 0.5, distillation_ratio: 0.5, 
    distillation_teacher_share: 0.5, teacher_average_steps: 4, disable_tqdm: 
    true}
