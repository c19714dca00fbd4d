"""The loss terms, as pure tensor functions."""

from hf_zeroshot.losses.agreement import agreement_divergence, mixed_sequence
from hf_zeroshot.losses.transport import state_movers_distance

__all__ = ["agreement_divergence", "mixed_sequence", "state_movers_distance"]
