# AT: ot_at.yaml's agreement term alone.
extends: zs.yaml
training:
  output_dir: runs/multi30k/at
  agreement_weight: 0.1
  agreement_fraction: 0.125
