"""Which family a checkpoint belongs to."""

from collections.abc import Mapping

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.models.aliases import LangcodesResolver
from hf_zeroshot.models.families import FAMILIES
from hf_zeroshot.models.family import NO_TAG, Family, alias_key
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.runtime.errors import UsageError, did_you_mean

# Those whose backbone and head give exactly the model's own loss.
MODEL_TYPES = tuple(sorted({kind for family in FAMILIES.values() for kind in family.model_types}))


def detect_family(
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    chosen_tags: Mapping[str, str] | None = None,
    prompt: str | None = None,
) -> Family:
    """The family that a model recorded, or else the one that recognises it.

    Args:
        config: The model's config.
        tokenizer: Its tokenizer.
        chosen_tags: The recipe's `model.languages`, which settles codes that fit several tags, or none.
        prompt: The recipe's `model.prompt`.

    Example:
        >>> detect_family(model.config, tokenizer, {"zh": "zho_Hans"}).tag("zh")
        'zho_Hans'
    """
    metadata = ModelMetadata.read(config) or ModelMetadata(_recognised(config, tokenizer).scheme)
    if metadata.scheme not in FAMILIES:
        raise UsageError(f"This model's family, '{metadata.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")
    family = FAMILIES[metadata.scheme]
    family.choose_prompt(config, tokenizer, metadata, prompt)
    aliases = family.make_aliases(tokenizer, metadata, LangcodesResolver())
    for code, tag in (chosen_tags or {}).items():
        fits = aliases.get(alias_key(tag), []) if family.tags_are_tokens else [tag]
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        metadata.languages[code] = fits[0]
    # A recorded code keeps its tag, whatever it would be matched to today.
    aliases |= {alias_key(code): [tag] for code, tag in metadata.languages.items()}
    return family(config, tokenizer, metadata, aliases)


def _recognised(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> type[Family]:
    for family in sorted(FAMILIES.values(), key=lambda family: -len(family.__mro__)):
        if "recognises" in vars(family) and family.recognises(config, tokenizer):
            return family
    raise UsageError(
        f"A '{config.model_type}' model with a {type(tokenizer).__name__} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB, T5 or decoder-only checkpoint."
    )
