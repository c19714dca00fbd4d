model:
  name_or_path: start
  languages: {qaa: Alpha, qab: Beta, qac: Gamma}
data:
  root: data
  train:
    - files: {qaa: train.qaa-qab.qaa, qab: train.qaa-qab.qab}
    - files: {qaa: train.qaa-qac.qaa, qac: train.qaa-qac.qac}
  test:
    - files: {qaa: test.qaa, qab: test.qab, qac: test.qac}
evaluation: {representation_sentences: 0}
decoding: {beams: 2}
training:
  output_dir: run
  max_steps: 302
  save_steps: 300
  max_tokens_per_batch: 300
  learning_rate: 0.01
  lr_scheduler_type: constant
  disable_tqdm: true
