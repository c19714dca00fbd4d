# CL: stage one as in zs.yaml, then the contrastive term.
extends: zs.yaml
training:
  output_dir: runs/multi30k/cl
  cl_weight: 1.0
