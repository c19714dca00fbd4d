# mBART-50, with its 250,000 embeddings frozen.
extends: base.yaml
model:
  name_or_path: facebook/mbart-large-50-many-to-many-mmt
  freeze_embeddings: true
training:
  output_dir: runs/finetune/mbart50
  activation_checkpointing: true
