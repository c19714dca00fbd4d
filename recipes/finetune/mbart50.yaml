# mBART-50, recomputing its layers to save memory.
extends: base.yaml
model:
  name_or_path: facebook/mbart-large-50-many-to-many-mmt
training:
  output_dir: runs/finetune/mbart50
  activation_checkpointing: true
