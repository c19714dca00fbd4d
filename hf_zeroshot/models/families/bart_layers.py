"""What the families that are built of Marian's or mBART's layers have in common."""

from hf_zeroshot.models.family import Family


class BartLayersFamily(Family):
    @property
    def start_id(self) -> int:
        return self.eos_id if self.config.model_type == "mbart" else super().start_id

    def ctranslate2_architecture(self) -> str:
        if self.config.model_type not in ("marian", "mbart"):
            return super().ctranslate2_architecture()
        # The Marian loader drops the last row as padding and starts from a zero vector, which is wrong once a
        # language was added or that row was trained. The layers are BART's, so BART's loader serves.
        self.config.normalize_before = self.config.normalize_embedding = self.config.model_type == "mbart"
        return "BartConfig"
