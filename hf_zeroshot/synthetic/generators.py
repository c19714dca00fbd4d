"""Who translates real sentences for the synthetic pairs."""

from collections.abc import Sequence
from typing import Protocol

from accelerate.utils import gather_object
from transformers import PreTrainedModel

from hf_zeroshot.decoding.engines.model import ModelEngine, resolved_config
from hf_zeroshot.models.family import Family, Sentence
from hf_zeroshot.synthetic.selection import LENGTH_SLACK, MAX_LENGTH_RATIO
from hf_zeroshot.training_args import ZeroShotTrainingArguments


class Generator(Protocol):
    def write(self, sentences: Sequence[Sentence], target: str, companions: Sequence[Sentence] = ()) -> list[Sentence]:
        """Every process must call it, and gets all the translations. One that never ends comes back empty.

        `companions` are real translations of the sentences into another language, which a writer may read too.
        """


class ModelGenerator:
    """A model with the student's own vocabulary."""

    def __init__(self, model: PreTrainedModel, family: Family, args: ZeroShotTrainingArguments) -> None:
        self._engine = ModelEngine(model, family)
        self._args = args

    def write(self, sentences: Sequence[Sentence], target: str, companions: Sequence[Sentence] = ()) -> list[Sentence]:
        args, engine, family = self._args, self._engine, self._engine.family
        lengths = [len(sentence.as_source) for sentence in sentences]
        changes = {"num_beams": args.synthetic_beams, "language_contrast": 0.0}
        config = resolved_config(engine.generation_config, family, changes)
        config.forced_eos_token_id = None
        written: list[tuple[int, list[int]]] = []
        # The processes share the same batches that one would make.
        for batch in list(engine.batches(lengths, config))[args.process_index :: args.world_size]:
            longest = MAX_LENGTH_RATIO * (lengths[batch[0]] + LENGTH_SLACK)
            config.max_length = min(int(longest), family.max_positions - max(family.overhead(target, target)))
            outputs = engine.generate([sentences[position] for position in batch], target, config)
            written += zip(batch, outputs, strict=True)
        return [
            family.sentence(ids if ids[-1:] == [family.eos_id] else [], target, is_target=True)
            for _, ids in sorted(gather_object(written))
        ]
