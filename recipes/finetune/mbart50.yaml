# mBART-50, in its many-to-many version.
extends: base.yaml
model:
  name_or_path: facebook/mbart-large-50-many-to-many-mmt
training:
  output_dir: runs/finetune/mbart50
