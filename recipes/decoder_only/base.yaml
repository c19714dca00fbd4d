# What the recipes for large decoder-only models share. It names no model: they extend it.
model:
  lora: {r: 16, alpha: 32}        # merged on saving
data:
  root: data
  train:
    - {files: {en: train.en-de.en, de: train.en-de.de}}
    - {files: {en: train.en-fr.en, fr: train.en-fr.fr}}
  validation:
    - files: {en: valid.en, de: valid.de, fr: valid.fr}
  test:
    - files: {en: test.en, de: test.de, fr: test.fr}
  # retain: [it]                  # the checkpoint's other languages that must not be forgotten
decoding: {beams: 1}
training:
  method: auto                    # chooses the settings that are left out, and logs why
