# OT+AT: stage one as in zs.yaml, then the paper's two terms.
extends: zs.yaml
training:
  output_dir: runs/multi30k/ot_at
  ot_weight: 0.1
  agreement_weight: 0.1
  agreement_fraction: 0.125       # the term costs two decoder passes, so estimate it on an eighth of the rows
