"""Which family a checkpoint belongs to, and what its languages may be called."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hf_zeroshot.errors import UsageError, did_you_mean
from hf_zeroshot.languages import english_name, is_language, spellings, two_letter_codes
from hf_zeroshot.models.family import FAMILIES, NO_TAG, Family, alias_key
from hf_zeroshot.models.manifest import Manifest

MODEL_TYPES = ("marian", "mbart", "m2m_100", "t5", "mt5")
_TAG = re.compile(r"__[a-z]{2,3}([_-]\w+)*__|[a-z]{2,3}_[A-Z][A-Za-z]{1,3}")
_MARIAN_TAG = re.compile(r">>[\w-]+<<")


def detect_family(config: Any, tokenizer: Any, chosen_tags: Mapping[str, str] | None = None) -> Family:
    """`chosen_tags` settles codes that fit several tags, or none."""
    manifest = Manifest.read(config) or Manifest(_scheme(config, tokenizer))
    aliases = _aliases(manifest.scheme, tokenizer, manifest.languages)
    for code, tag in (chosen_tags or {}).items():
        fits = [tag] if manifest.scheme == "t5" else aliases.get(alias_key(tag), [])
        if len(fits) != 1 or fits == [NO_TAG]:
            known = {tag for tags in aliases.values() for tag in tags}
            raise UsageError(f"model.languages.{code}: '{tag}' is not one tag of this model.{did_you_mean(tag, known)}")
        manifest.languages[code] = fits[0]
    aliases |= {alias_key(code): [tag] for code, tag in manifest.languages.items()}
    return FAMILIES[manifest.scheme](config, tokenizer, manifest, aliases)


def _scheme(config: Any, tokenizer: Any) -> str:
    tokenizer_class = type(tokenizer).__name__
    if config.model_type in ("t5", "mt5"):
        return "t5"
    if config.model_type == "marian" and tokenizer_class.startswith("Marian"):
        return "marian" if _marian_tags(tokenizer) else "marian_one_target"
    if config.model_type == "mbart" and tokenizer_class.startswith("MBartTokenizer"):
        return "mbart25"
    if config.model_type in MODEL_TYPES and _special_tags(tokenizer):
        return "source_tag"
    raise UsageError(
        f"A '{config.model_type}' model with a {tokenizer_class} has no language tags that hf-zeroshot knows. "
        "Use a Marian, mBART, M2M100, NLLB or T5 checkpoint."
    )


def _marian_tags(tokenizer: Any) -> list[str]:
    return [token for token in tokenizer.get_vocab() if _MARIAN_TAG.fullmatch(token)]


def _special_tags(tokenizer: Any) -> list[str]:
    tokens = {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab(), *getattr(tokenizer, "lang_token_to_id", ())}
    return sorted(token for token in tokens if _TAG.fullmatch(token))


def _aliases(scheme: str, tokenizer: Any, trained: Mapping[str, str]) -> dict[str, list[str]]:
    if scheme == "t5":
        names = [(code, english_name(code)) for code in two_letter_codes()] + list(trained.items())
        return _by_closest_spelling(names) | {alias_key(name): [name] for _, name in names}
    if not scheme.startswith("marian"):
        return _by_closest_spelling((tag, tag) for tag in _special_tags(tokenizer))
    # Marian is never told its source, so any language may be one.
    sources = {code: [NO_TAG] for code in two_letter_codes()}
    if scheme == "marian":
        return sources | _by_closest_spelling((tag, tag) for tag in _marian_tags(tokenizer))
    targets = [tokenizer.target_lang] if is_language(tokenizer.target_lang or "") else sources
    return sources | _by_closest_spelling((code, code) for code in targets)


def _by_closest_spelling(codes_and_tags: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """For each spelling, the tags that it names most exactly: `ar` is Standard Arabic before any dialect."""
    ranked: dict[str, dict[int, list[str]]] = {}
    for code, tag in codes_and_tags:
        for looseness, names in enumerate(spellings(code)):
            for name in names:
                ranked.setdefault(alias_key(name), {}).setdefault(looseness, []).append(tag)
    return {name: sorted(set(tags[min(tags)])) for name, tags in ranked.items()}
