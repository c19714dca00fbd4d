# OPUS-7: English with Arabic, German, French, Dutch, Russian and Chinese, from OPUS-100.
extends: ../paper.yaml
data:
  train:
    - {dataset: &opus Helsinki-NLP/opus-100, config: ar-en}
    - {dataset: *opus, config: de-en}
    - {dataset: *opus, config: en-fr}
    - {dataset: *opus, config: en-nl}
    - {dataset: *opus, config: en-ru}
    - {dataset: *opus, config: en-zh}
  # OPUS-100 has no zero-shot validation set, so validation logs only the on-target rate there.
  validation:
    - {dataset: *opus, config: ar-en}
    - {dataset: *opus, config: de-en}
    - {dataset: *opus, config: en-fr}
    - {dataset: *opus, config: en-nl}
    - {dataset: *opus, config: en-ru}
    - {dataset: *opus, config: en-zh}
  test:
    - {dataset: *opus, config: ar-en}
    - {dataset: *opus, config: de-en}
    - {dataset: *opus, config: en-fr}
    - {dataset: *opus, config: en-nl}
    - {dataset: *opus, config: en-ru}
    - {dataset: *opus, config: en-zh}
    - {dataset: *opus, config: ar-de}
    - {dataset: *opus, config: ar-fr}
    - {dataset: *opus, config: ar-nl}
    - {dataset: *opus, config: ar-ru}
    - {dataset: *opus, config: ar-zh}
    - {dataset: *opus, config: de-fr}
    - {dataset: *opus, config: de-nl}
    - {dataset: *opus, config: de-ru}
    - {dataset: *opus, config: de-zh}
    - {dataset: *opus, config: fr-nl}
    - {dataset: *opus, config: fr-ru}
    - {dataset: *opus, config: fr-zh}
    - {dataset: *opus, config: nl-ru}
    - {dataset: *opus, config: nl-zh}
    - {dataset: *opus, config: ru-zh}
training:
  output_dir: runs/opus7/ot_at
  max_steps: 300000
  alignment_start_step: 100000
  ot_weight: 0.3
  agreement_weight: 0.01
