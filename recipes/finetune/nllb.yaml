# NLLB-200-distilled-600M, with LoRA. Its weights are for non-commercial use.
extends: base.yaml
model:
  name_or_path: facebook/nllb-200-distilled-600M
  lora: {r: 16, alpha: 32}
  # languages: {zh: zho_Hans}             # where a plain code fits several tags
  # new_languages: {cni: {like: quy}}     # a language that the checkpoint lacks
training:
  output_dir: runs/finetune/nllb
