# CrossConST: stage one as in zs.yaml, then the cross-lingual consistency term.
extends: zs.yaml
training:
  output_dir: runs/multi30k/crossconst
  crossconst_weight: 0.25
