# GemmaX2 2B, asked in its own prompt, which has no chat template. Not run at full size.
extends: base.yaml
model:
  name_or_path: ModelSpace/GemmaX2-28-2B-v0.1
training:
  output_dir: runs/decoder_only/gemmax2
