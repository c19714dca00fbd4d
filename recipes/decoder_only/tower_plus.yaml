# Tower+ 2B, asked in its own prompt through its chat template. Not run at full size.
extends: base.yaml
model:
  name_or_path: Unbabel/Tower-Plus-2B
training:
  output_dir: runs/decoder_only/tower_plus
