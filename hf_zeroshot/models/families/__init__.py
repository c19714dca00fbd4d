"""The kinds of checkpoints: how each is recognised, and which parts it is made of."""

# TEMPORARY, until the pipeline has moved to `make_family`.
from functools import partial

from hf_zeroshot.models.families.kinds import KINDS, make_family

FAMILIES = dict.fromkeys(KINDS, partial(make_family))
