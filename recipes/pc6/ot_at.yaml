# PC-6: English with Kazakh, Turkish, Romanian, Czech and Russian.
extends: ../paper.yaml
data:
  root: data/pc6
  temperature: 5                  # our choice: the pairs differ in size by orders of magnitude
  train:
    - files: {en: train.en-kk.en, kk: train.en-kk.kk}
    - files: {en: train.en-tr.en, tr: train.en-tr.tr}
    - files: {en: train.en-ro.en, ro: train.en-ro.ro}
    - files: {en: train.en-cs.en, cs: train.en-cs.cs}
    - files: {en: train.en-ru.en, ru: train.en-ru.ru}
  validation:
    - files: {en: valid.en, kk: valid.kk, tr: valid.tr, ro: valid.ro, cs: valid.cs, ru: valid.ru}
  test:
    - files: {en: test.en, kk: test.kk, tr: test.tr, ro: test.ro, cs: test.cs, ru: test.ru}
training:
  output_dir: runs/pc6/ot_at
  max_steps: 300000
  alignment_start_step: 100000
  ot_weight: 0.2
  agreement_weight: 0.003
