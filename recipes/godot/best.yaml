# A small new model for a program's interface, with back-translation and distillation from the pivot.
model:
  architecture: marian
  vocab_size: 4000
  config:
    d_model: 128
    encoder_layers: 2
    decoder_layers: 2
    encoder_ffn_dim: 512
    decoder_ffn_dim: 512
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    init_std: 0.04
    dropout: 0.1
data:
  root: https://raw.githubusercontent.com/godotengine/godot-editor-l10n/da7b2eb4c053482af6fcccb26707d8c5d14705a4/editor
  # All three set aside the same English strings, whose translations then score the zero-shot directions.
  train:
    - {table: de.po, holdout: {validation: 150, test: 350, by: en}, name: godot}
    - {table: fr.po, holdout: {validation: 150, test: 350, by: en}, name: godot}
    - {table: es.po, holdout: {validation: 150, test: 350, by: en}, name: godot}
  filters: {max_tokens: 128}
decoding: {beams: 5, length_penalty: 0.6}
training:
  output_dir: runs/godot/best
  max_steps: 1300
  max_tokens_per_batch: 1500
  muon: true
  learning_rate: 4.0e-3
  warmup_steps: 150
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 400, decay_type: linear}
  adam_beta2: 0.98
  label_smoothing_factor: 0.1
  alignment_start_step: 900       # the trained directions must be good enough to teach
  back_translation_ratio: 1
  back_translation_teacher_share: 0.7
  distillation_ratio: 1
  distillation_teacher_share: 0.7
  teacher_average_steps: 100
  synthetic_reuse: 2
  save_steps: 450
  eval_steps: 650
