# What the recipes in this folder share. It names no model: they extend it.
data:
  root: data
  train:
    - {files: {en: train.en-de.en, de: train.en-de.de}}
    - {files: {en: train.en-fr.en, fr: train.en-fr.fr}}
  validation:
    - files: {en: valid.en, de: valid.de, fr: valid.fr}
  test:
    # Italian is not trained on. Its directions are scored as `retained`, which shows what fine-tuning cost them.
    - files: {en: test.en, de: test.de, fr: test.fr, it: test.it}
  # retain: [it]                  # keeps a language without data of its own
training:
  method: auto                    # chooses the settings that are left out, and logs why
