model:
  vocab_size: 200
  config: {d_model: 16, encoder_layers: 1, decoder_layers: 1, encoder_ffn_dim: 32, decoder_ffn_dim: 32,
    encoder_attention_heads: 2, decoder_attention_heads: 2, init_std: 0.1, max_position_embeddings: 64}
data:
  root: data
  train:
    - {files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}, holdout: {validation: 3, test: 4}}
    - {files: {qaa: train.qaa-qac.qaa, qac: train.qaa-qac.qac}, holdout: {validation: 3, test: 4}}
  test:
    - files: {qaa: test.qaa, qab: test.qab, qac: test.qac}
evaluation: {representation_sentences: 0, max_sentences: 3}
training:
  output_dir: run
  method: auto
  max_steps: 310
  max_tokens_per_batch: 300
  learning_rate: 0.01
  denoising_ratio: 0.5
  disable_tqdm: true
