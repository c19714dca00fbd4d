"""Which family a checkpoint belongs to."""

from collections.abc import Mapping

from transformers import PretrainedConfig, PreTrainedTokenizerBase

from hf_zeroshot.errors import UsageError, did_you_mean
from hf_zeroshot.models.aliases import LanguageSpeller
from hf_zeroshot.models.families import FAMILIES
from hf_zeroshot.models.family import NO_TAG, Family, alias_key
from hf_zeroshot.models.manifest import Manifest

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
    manifest = Manifest.read(config) or Manifest(_recognised(config, tokenizer).scheme)
    if manifest.scheme not in FAMILIES:
        raise UsageError(f"This model's family, '{manifest.scheme}', is from a newer hf-zeroshot. Upgrade to open it.")
    family = FAMILIES[manifest.scheme]
    family.choose_prompt(config, tokenizer, manifest, prompt)
    aliases = family.make_aliases(tokenizer, manifest, LanguageSpeller())
    for code, tag in (chosen_tags or {}).items():
        fits = aliases.get(alias_key(tag), []) if family.tags_are_tokens else [tag]
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        manifest.languages[code] = fits[0]
    # A recorded code keeps its tag, whatever it would be matched to today.
    aliases |= {alias_key(code): [tag] for code, tag in manifest.languages.items()}
    return family(config, tokenizer, manifest, aliases)


def _recognised(config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> type[Family]:
    for family in sorted(FAMILIES.values(), key=lambda family: -len(family.__mro__)):
        if "recognises" in vars(family) and family.recognises(config, tokenizer):
            return family
    raise UsageError(
        f"A '{config.model_type}' model with a {type(tokenizer).__name__} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB, T5 or decoder-only checkpoint."
    )
