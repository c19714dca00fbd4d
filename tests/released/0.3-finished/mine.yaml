model:
  vocab_size: 200
  config: {d_model: 16, encoder_layers: 1, decoder_layers: 1, encoder_ffn_dim: 32, decoder_ffn_dim: 32,
    encoder_attention_heads: 2, decoder_attention_heads: 2, init_std: 0.1, max_position_embeddings: 64}
data:
  root: data
  train:
    - files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}
    - files: {qaa: train.qaa-qac.qaa, qac: train.qaa-qac.qac}
  test:
    - files: {qaa: test.qaa, qab: test.qab, qac: test.qac}
evaluation: {representation_sentences: 0}
decoding: {beams: 2, length_penalty: 0.6}
training:
  output_dir: run
  max_steps: 302
  save_steps: 300
  max_tokens_per_batch: 300
  learning_rate: 0.01
  lr_scheduler_type: constant
  alignment_start_step: 250
  ot_weight: 0.1
  agreement_weight: 0.1
  disable_tqdm: true
