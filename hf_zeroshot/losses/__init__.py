"""Offers the two terms of Gu and Feng's loss as plain functions. `objective.py` adds them up."""

from hf_zeroshot.losses.paper import agreement_divergence, mixed_sequence, state_movers_distance

__all__ = ["agreement_divergence", "mixed_sequence", "state_movers_distance"]
