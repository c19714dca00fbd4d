# OT: ot_at.yaml's transport term alone.
extends: zs.yaml
training:
  output_dir: runs/multi30k/ot
  ot_weight: 0.1
