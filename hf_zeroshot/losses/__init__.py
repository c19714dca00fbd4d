"""The loss terms, as pure tensor functions."""

from hf_zeroshot.losses.paper import agreement_divergence, mixed_sequence, state_movers_distance

__all__ = ["agreement_divergence", "mixed_sequence", "state_movers_distance"]
