format: 2
name: mine
model:
  name_or_path: null
  architecture: marian
  vocab_size: 200
  config:
    d_model: 16
    encoder_layers: 1
    decoder_layers: 1
    encoder_ffn_dim: 32
    decoder_ffn_dim: 32
    encoder_attention_heads: 2
    decoder_attention_heads: 2
    init_std: 0.1
    max_position_embeddings: 64
  encoder_tag: source
  languages: {}
  new_languages: {}
  prompt: null
  lora: null
  freeze_embeddings: false
  trim_vocabulary: false
data:
  root: data
  train:
  - files:
      qaa: train.qaa-qab.qaa
      qab: train.qaa-qab.qab
    holdout:
      validation: 3
      test: 4
  - files:
      qaa: train.qaa-qac.qaa
      qac: train.qaa-qac.qac
    holdout:
      validation: 3
      test: 4
  validation: []
  test:
  - files:
      qaa: test.qaa
      qab: test.qab
      qac: test.qac
  monolingual: []
  zero_shot_directions: null
  join_on: null
  retain: []
  filters:
    repair: true
    damaged: true
    empty: true
    max_tokens: 256
    max_length_ratio: 3.0
    untranslated: true
    duplicates: true
    held_out: true
    wrong_language: null
  temperature: 1.0
  streaming: false
  workers: null
decoding:
  beams: 5
  length_penalty: 0.6
  language_contrast: 0.0
evaluation:
  baseline: false
  extra_metrics: {}
  max_sentences: 3
  validation_sentences: 200
  representation_sentences: 0
training:
  output_dir: run
  max_steps: 310
  max_tokens_per_batch: 300
  learning_rate: 0.01
  denoising_ratio: 0.5
  disable_tqdm: true
  distillation_ratio: 1.0
  back_translation_ratio: 1.0
  distillation_teacher_share: 0.7
  back_translation_teacher_share: 0.7
  synthetic_reuse: 2.0
  muon: true
  label_smoothing_factor: 0.1
  bf16: false
  warmup_steps: 21
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs:
    num_decay_steps: 93
    decay_type: linear
  adam_beta2: 0.98
  save_steps: 155
  save_total_limit: 2
  logging_steps: 16
  synthetic_start_step: 217
  synthetic_refresh_steps: 38
  teacher_average_steps: 38
  seed: 42
  weight_decay: 0.0
  max_grad_norm: 1.0
  adam_beta1: 0.9
  adam_epsilon: 1e-08
  gradient_accumulation_steps: 1
