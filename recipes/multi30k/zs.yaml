# ZS: cross-entropy alone. The other recipes in this folder extend it.
model:
  architecture: marian            # post-norm, which zero-shot translation prefers
  vocab_size: 4000                # joint BPE, learnt from the training pairs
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
  root: https://raw.githubusercontent.com/multi30k/dataset/a3d2e0d26b56f3846f66a952536ffed4e401d05a/data/task1/raw
  # Each line pairs English with one language only, so no two non-English sentences ever meet.
  train:
    - {files: {en: train.en.gz, de: train.de.gz}, lines: "0::3"}
    - {files: {en: train.en.gz, fr: train.fr.gz}, lines: "1::3"}
    - {files: {en: train.en.gz, cs: train.cs.gz}, lines: "2::3"}
  validation:
    - files: {en: val.en.gz, de: val.de.gz, fr: val.fr.gz, cs: val.cs.gz}
      name: val
  test:
    - files:
        en: test_2016_flickr.en.gz
        de: test_2016_flickr.de.gz
        fr: test_2016_flickr.fr.gz
        cs: test_2016_flickr.cs.gz
      name: flickr2016
decoding: {beams: 5, length_penalty: 0.6}
training:
  output_dir: runs/multi30k/zs
  max_steps: 3300
  max_tokens_per_batch: 1500
  alignment_start_step: 2500      # stage one ends here, and the rate starts to fall
  learning_rate: 3.0e-3
  warmup_steps: 300
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 800, decay_type: linear}
  adam_beta2: 0.98
  label_smoothing_factor: 0.1
  save_steps: 500
  eval_steps: 1100
