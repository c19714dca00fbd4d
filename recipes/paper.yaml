# What Gu and Feng's four experiments share. It has no data: iwslt17, iwslt_b, pc6 and opus7 extend it.
model:
  architecture: marian            # with the default sizes, a post-norm Transformer-base with all embeddings shared
  vocab_size: 32000
  config: {d_model: 512, encoder_layers: 6, decoder_layers: 6, dropout: 0.1}
decoding: {beams: 5, length_penalty: 0.6}
training:
  # About 32,000 tokens an update. On N devices, divide the accumulation by N.
  max_tokens_per_batch: 4000
  gradient_accumulation_steps: 8
  learning_rate: 7.0e-4
  warmup_steps: 4000
  lr_scheduler_type: inverse_sqrt
  adam_beta2: 0.98
  label_smoothing_factor: 0.1
  save_steps: 2000
  save_total_limit: 5
