# ZS: cross-entropy alone. The other recipes in this folder extend it.
model:
  architecture: marian
  vocab_size: 4000
  config:
    d_model: 128
    encoder_layers: 2
    decoder_layers: 2
    encoder_attention_heads: 4
    decoder_attention_heads: 4
    init_std: 0.04
    dropout: 0.0                  # the model is too small to overfit in this many steps
data:
  # The folder of deu-eng/ and the rest.
  root: https://raw.githubusercontent.com/Helsinki-NLP/OPUS-MT-testsets/ac0f19c0be3cb4e0d9450fcb2d7a9847c4bdd180/datasets/helsinki_nlp/tatoeba/testsets
  # The `held_out` filter drops every pair that shares a sentence with the validation or test lines.
  train:
    - files: &de_en {de: deu-eng/tatoeba-test-v2021-08-07.deu, en: deu-eng/tatoeba-test-v2021-08-07.eng}
    - files: &en_fr {en: eng-fra/tatoeba-test-v2021-08-07.eng, fr: eng-fra/tatoeba-test-v2021-08-07.fra}
    - files: &en_ru {en: eng-rus/tatoeba-test-v2021-08-07.eng, ru: eng-rus/tatoeba-test-v2021-08-07.rus}
    - files: &en_es {en: eng-spa/tatoeba-test-v2021-08-07.eng, es: eng-spa/tatoeba-test-v2021-08-07.spa}
  validation:
    - {files: *de_en, lines: "0::40", name: tatoeba}
    - {files: *en_fr, lines: "0::40", name: tatoeba}
    - {files: *en_ru, lines: "0::40", name: tatoeba}
    - {files: *en_es, lines: "0::40", name: tatoeba}
    - files: &de_fr {de: deu-fra/tatoeba-test-v2021-08-07.deu, fr: deu-fra/tatoeba-test-v2021-08-07.fra}
      lines: "0::40"
      name: tatoeba
    - files: &de_ru {de: deu-rus/tatoeba-test-v2021-08-07.deu, ru: deu-rus/tatoeba-test-v2021-08-07.rus}
      lines: "0::40"
      name: tatoeba
    - files: &de_es {de: deu-spa/tatoeba-test-v2021-08-07.deu, es: deu-spa/tatoeba-test-v2021-08-07.spa}
      lines: "0::40"
      name: tatoeba
    - files: &fr_ru {fr: fra-rus/tatoeba-test-v2021-08-07.fra, ru: fra-rus/tatoeba-test-v2021-08-07.rus}
      lines: "0::40"
      name: tatoeba
    - files: &fr_es {fr: fra-spa/tatoeba-test-v2021-08-07.fra, es: fra-spa/tatoeba-test-v2021-08-07.spa}
      lines: "0::40"
      name: tatoeba
    - files: &ru_es {ru: rus-spa/tatoeba-test-v2021-08-07.rus, es: rus-spa/tatoeba-test-v2021-08-07.spa}
      lines: "0::40"
      name: tatoeba
  test:
    - {files: *de_en, lines: "10::20", name: tatoeba}
    - {files: *en_fr, lines: "10::20", name: tatoeba}
    - {files: *en_ru, lines: "10::20", name: tatoeba}
    - {files: *en_es, lines: "10::20", name: tatoeba}
    - {files: *de_fr, lines: "10::20", name: tatoeba}
    - {files: *de_ru, lines: "10::20", name: tatoeba}
    - {files: *de_es, lines: "10::20", name: tatoeba}
    - {files: *fr_ru, lines: "10::20", name: tatoeba}
    - {files: *fr_es, lines: "10::20", name: tatoeba}
    - {files: *ru_es, lines: "10::20", name: tatoeba}
decoding: {beams: 5, length_penalty: 0.6}
training:
  output_dir: runs/tatoeba/zs
  max_steps: 2300
  max_tokens_per_batch: 1500
  alignment_start_step: 1600      # stage one ends here, and the rate starts to fall
  muon: true
  learning_rate: 4.0e-3
  warmup_steps: 200
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 700, decay_type: linear}
  adam_beta2: 0.98
  label_smoothing_factor: 0.1
  save_steps: 400
  eval_steps: 1150
