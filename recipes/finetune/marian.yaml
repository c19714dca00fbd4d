# A Marian model with many sources and many targets: Indo-European to Indo-European.
extends: base.yaml
model:
  name_or_path: Helsinki-NLP/opus-mt-ine-ine
training:
  output_dir: runs/finetune/marian
