"""The table of families."""

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.decoder_only import CAUSAL, TRANSLATEGEMMA
from hf_zeroshot.models.families.marian import MARIAN, ONE_TARGET_MARIAN
from hf_zeroshot.models.families.t5 import MADLAD, T5
from hf_zeroshot.models.families.tagged import MBART25, SMALL100, SOURCE_TAG, TARGET_TAG
from hf_zeroshot.models.family import Checkpoint, Family, FamilyKind
from hf_zeroshot.models.language_tags import Aliases
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.runtime.errors import UsageError

# A checkpoint belongs to the first that recognises it.
_IN_ORDER = (SMALL100, MBART25, ONE_TARGET_MARIAN, MARIAN, SOURCE_TAG, TARGET_TAG, MADLAD, T5, TRANSLATEGEMMA, CAUSAL)
KINDS = {kind.scheme: kind for kind in _IN_ORDER}


def kind_of(metadata: ModelMetadata) -> FamilyKind:
    if metadata.scheme not in KINDS:
        raise UsageError(f"This model's family, '{metadata.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")
    return KINDS[metadata.scheme]


def make_family(
    config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
) -> Family:
    """Puts a family together once its metadata and aliases are known, as they are in an exported pipeline."""
    kind = kind_of(metadata)
    return Family(kind, config, tokenizer, metadata, kind.template(Checkpoint(config, tokenizer, metadata), aliases))
