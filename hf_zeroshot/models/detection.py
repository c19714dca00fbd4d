"""Which family a checkpoint belongs to."""

from collections.abc import Mapping
from dataclasses import replace

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.families.aliases import LangcodesResolver
from hf_zeroshot.models.families.kinds import KINDS, kind_of, make_family
from hf_zeroshot.models.families.prompt_choice import with_prompt
from hf_zeroshot.models.family import Checkpoint, Family
from hf_zeroshot.models.language_tags import NO_TAG, alias_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.runtime.errors import UsageError, did_you_mean

# Those whose backbone and head give exactly the model's own loss.
MODEL_TYPES = tuple(sorted({model_type for kind in KINDS.values() for model_type in kind.model_types}))


def detect_family(
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    chosen_tags: Mapping[str, str] | None = None,
    prompt: str | None = None,
) -> Family:
    """Makes the family that a model recorded, or else the one that recognises it. The config is not written to.

    Args:
        config: The model's config.
        tokenizer: Its tokenizer.
        chosen_tags: The recipe's `model.languages`, which settles codes that fit several tags, or none.
        prompt: The recipe's `model.prompt`.
    """
    metadata = ModelMetadata.read(config) or ModelMetadata(_recognised_scheme(config, tokenizer))
    kind = kind_of(metadata)
    metadata = with_prompt(Checkpoint(config, tokenizer, metadata), prompt)
    aliases = kind.aliases(Checkpoint(config, tokenizer, metadata), LangcodesResolver())
    recorded = dict(metadata.languages)
    for code, tag in (chosen_tags or {}).items():
        fits = aliases.get(alias_key(tag), []) if kind.tags_are_tokens else [tag]
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        recorded[code] = fits[0]
    # A recorded code keeps its tag, whatever it would be matched to today.
    aliases |= {alias_key(code): [tag] for code, tag in recorded.items()}
    return make_family(config, tokenizer, replace(metadata, languages=recorded), aliases)


def _recognised_scheme(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> str:
    for kind in KINDS.values():
        if kind.recognises(config, tokenizer):
            return kind.scheme
    raise UsageError(
        f"A '{config.model_type}' model with a {type(tokenizer).__name__} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB, T5 or decoder-only checkpoint."
    )
