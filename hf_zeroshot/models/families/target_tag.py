"""Our new models with `encoder_tag: target`: `tgt X </s>` to `tgt Y </s>`."""

from typing import ClassVar

from hf_zeroshot.models.families.source_tag import SourceTagFamily
from hf_zeroshot.models.family import Sentence


class TargetTagFamily(SourceTagFamily):
    scheme = "target_tag"
    encoder_tag: ClassVar[str | None] = "target"

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        return [self.tag_id(target), *x.as_source, self.eos_id]

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        return None, self._language_of(labels[:1])

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        return super().stock_call(target, target)
