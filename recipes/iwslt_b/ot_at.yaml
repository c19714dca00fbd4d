# IWSLT-b: the chain nl-de-en-it-ro. The archive holds the same talks in every language, so each link takes
# a different quarter of its lines.
extends: ../iwslt17/ot_at.yaml
data:
  train:
    - {files: {de: train.tags.de-nl.de, nl: train.tags.de-nl.nl}, lines: "0::4"}
    - {files: {de: train.tags.de-en.de, en: train.tags.de-en.en}, lines: "1::4"}
    - {files: {en: train.tags.en-it.en, it: train.tags.en-it.it}, lines: "2::4"}
    - {files: {it: train.tags.it-ro.it, ro: train.tags.it-ro.ro}, lines: "3::4"}
training:
  output_dir: runs/iwslt_b/ot_at
  ot_weight: 0.2
  agreement_weight: 0.002
