# SRA: stage one as in zs.yaml, then the cosine distance between pooled states.
extends: zs.yaml
training:
  output_dir: runs/multi30k/sra
  sra_weight: 25.0
