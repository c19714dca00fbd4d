"""Publishing a model on the Hub."""

from hf_zeroshot.hub.card import model_card
from hf_zeroshot.hub.upload import check_access, push

__all__ = ["check_access", "model_card", "push"]
