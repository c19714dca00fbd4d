# IWSLT17: English with German, Italian, Dutch and Romanian.
extends: ../paper.yaml
model:
  config: {dropout: 0.3}
data:
  # Files are read from inside the archive. A local copy works too: data.root=PATH.zip/DeEnItNlRo-DeEnItNlRo
  root: https://huggingface.co/datasets/IWSLT/iwslt2017/resolve/main/data/2017-01-trnmted/texts/DeEnItNlRo/DeEnItNlRo/DeEnItNlRo-DeEnItNlRo.zip/DeEnItNlRo-DeEnItNlRo
  train:
    - files: {de: train.tags.de-en.de, en: train.tags.de-en.en}
    - files: {en: train.tags.en-it.en, it: train.tags.en-it.it}
    - files: {en: train.tags.en-nl.en, nl: train.tags.en-nl.nl}
    - files: {en: train.tags.en-ro.en, ro: train.tags.en-ro.ro}
  validation:
    - {name: dev2010, files: {de: IWSLT17.TED.dev2010.de-en.de.xml, en: IWSLT17.TED.dev2010.de-en.en.xml}}
    - {name: dev2010, files: {de: IWSLT17.TED.dev2010.de-it.de.xml, it: IWSLT17.TED.dev2010.de-it.it.xml}}
    - {name: dev2010, files: {de: IWSLT17.TED.dev2010.de-nl.de.xml, nl: IWSLT17.TED.dev2010.de-nl.nl.xml}}
    - {name: dev2010, files: {de: IWSLT17.TED.dev2010.de-ro.de.xml, ro: IWSLT17.TED.dev2010.de-ro.ro.xml}}
    - {name: dev2010, files: {en: IWSLT17.TED.dev2010.en-it.en.xml, it: IWSLT17.TED.dev2010.en-it.it.xml}}
    - {name: dev2010, files: {en: IWSLT17.TED.dev2010.en-nl.en.xml, nl: IWSLT17.TED.dev2010.en-nl.nl.xml}}
    - {name: dev2010, files: {en: IWSLT17.TED.dev2010.en-ro.en.xml, ro: IWSLT17.TED.dev2010.en-ro.ro.xml}}
    - {name: dev2010, files: {it: IWSLT17.TED.dev2010.it-nl.it.xml, nl: IWSLT17.TED.dev2010.it-nl.nl.xml}}
    - {name: dev2010, files: {it: IWSLT17.TED.dev2010.it-ro.it.xml, ro: IWSLT17.TED.dev2010.it-ro.ro.xml}}
    - {name: dev2010, files: {nl: IWSLT17.TED.dev2010.nl-ro.nl.xml, ro: IWSLT17.TED.dev2010.nl-ro.ro.xml}}
  test:
    - {name: tst2010, files: {de: IWSLT17.TED.tst2010.de-en.de.xml, en: IWSLT17.TED.tst2010.de-en.en.xml}}
    - {name: tst2010, files: {de: IWSLT17.TED.tst2010.de-it.de.xml, it: IWSLT17.TED.tst2010.de-it.it.xml}}
    - {name: tst2010, files: {de: IWSLT17.TED.tst2010.de-nl.de.xml, nl: IWSLT17.TED.tst2010.de-nl.nl.xml}}
    - {name: tst2010, files: {de: IWSLT17.TED.tst2010.de-ro.de.xml, ro: IWSLT17.TED.tst2010.de-ro.ro.xml}}
    - {name: tst2010, files: {en: IWSLT17.TED.tst2010.en-it.en.xml, it: IWSLT17.TED.tst2010.en-it.it.xml}}
    - {name: tst2010, files: {en: IWSLT17.TED.tst2010.en-nl.en.xml, nl: IWSLT17.TED.tst2010.en-nl.nl.xml}}
    - {name: tst2010, files: {en: IWSLT17.TED.tst2010.en-ro.en.xml, ro: IWSLT17.TED.tst2010.en-ro.ro.xml}}
    - {name: tst2010, files: {it: IWSLT17.TED.tst2010.it-nl.it.xml, nl: IWSLT17.TED.tst2010.it-nl.nl.xml}}
    - {name: tst2010, files: {it: IWSLT17.TED.tst2010.it-ro.it.xml, ro: IWSLT17.TED.tst2010.it-ro.ro.xml}}
    - {name: tst2010, files: {nl: IWSLT17.TED.tst2010.nl-ro.nl.xml, ro: IWSLT17.TED.tst2010.nl-ro.ro.xml}}
training:
  output_dir: runs/iwslt17/ot_at
  max_steps: 100000
  alignment_start_step: 20000
  ot_weight: 0.4
  agreement_weight: 0.001
