"""Works out what a checkpoint lacks for some languages: tags, and characters that its tokenizer can't write."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from hf_zeroshot.languages.codes import full_english_name
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.language_tags import NO_TAG, alias_key

# Letters, accents and punctuation. Translation protects symbols and emoji, so the model need not write them.
_WRITING = ("L", "M", "P")
# A character that fewer of a language's sentences have is taken for a stray.
_LEAST_FRACTION = 0.001
_LARGE_VOCABULARY = 100_000


def new_tags(family: Family, related: Mapping[str, str | None]) -> dict[str, str]:
    """Makes a tag for each language of `related` that has none.

    A regional variety such as pt-BR gets one of its own if it is said to be like another language.
    """
    tags = {}
    for code, like in related.items():
        fits = family.languages.aliases.get(alias_key(code), []) if like else family.languages.fitting_tags(code)
        if len(fits) > 1:
            family.languages.tag(code, as_target=True)
        if fits in ([], [NO_TAG]):
            tags[code] = family.kind.new_tag.format(code=code, name=full_english_name(code))
    return tags


def missing_characters(family: Family, texts: Sequence[str]) -> Counter[str]:
    """Counts the texts that have each character which the tokenizer, once it has normalised it, turns into `<unk>`."""
    tokenizer = family.tokenizer

    def unknown(characters: Iterable[str]) -> set[str]:
        visible = [one for one in characters if not one.isspace() and one != "▁"]
        spelt = zip(visible, family.text_tokenizer.sentences(visible, ""), strict=True)
        return {one for one, x in spelt if tokenizer.unk_token_id in x.as_source + x.as_target}

    # Normalising is slow, so it is kept for texts with an unknown character, or an accent that may compose into one.
    present = set().union(*texts)
    suspects = unknown(present) | set(filter(unicodedata.combining, present))
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None
    pieces = getattr(tokenizer, "sp_model", None) or getattr(tokenizer, "spm_source", None)
    normalize = normalizer.normalize_str if normalizer else pieces.normalize if pieces else str
    counts = Counter(one for text in texts if not suspects.isdisjoint(text) for one in set(normalize(text)))
    return Counter({one: counts[one] for one in unknown(counts)})


def missing_letters(family: Family, texts: Sequence[str]) -> set[str]:
    """Finds the letters and punctuation of one language's text that the tokenizer can't write.

    None is returned if all are strays. Nor is a large vocabulary grown for punctuation alone, since one new row makes
    the optimiser keep its state for the whole matrix: 4 GB for NLLB.
    """
    counts = missing_characters(family, texts)
    letters = {one for one in counts if unicodedata.category(one).startswith(_WRITING)}
    common = {one for one in letters if counts[one] >= _LEAST_FRACTION * len(texts)}
    if family.vocabulary_size > _LARGE_VOCABULARY:
        common = {one for one in common if not unicodedata.category(one).startswith("P")}
    return letters if common else set()
