# The paper's method: optimal transport and agreement, from the end of stage one.
extends: zs.yaml
training:
  output_dir: runs/tatoeba/ot_at
  ot_weight: 0.1
  agreement_weight: 0.1
  agreement_fraction: 0.125
