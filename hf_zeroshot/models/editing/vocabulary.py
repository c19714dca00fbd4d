"""Grows or trims the vocabulary of a model and its tokenizer together."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.editing.growing import new_tags
from hf_zeroshot.models.editing.rows import fit_config, fit_rows
from hf_zeroshot.models.editing.tokenizer_files import edited_tokenizer
from hf_zeroshot.models.editing.trimming import unneeded_tokens
from hf_zeroshot.models.family import Family
from hf_zeroshot.runtime.errors import UsageError


def grow(
    model: PreTrainedModel | None,
    family: Family,
    related: Mapping[str, str | None],
    characters: Iterable[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
) -> Family:
    """Adds languages and characters to a model, in place, and returns its new family.

    Args:
        model: None changes only the family's config.
        family: The model's family so far.
        related: Each language to add, with the one whose tag its own starts from, or None for the mean of all tags.
        characters: Those to add as tokens.
        tokenizer: The outcome of an earlier edit of this vocabulary, to take as it is.
    """
    if related and family.cannot_extend:
        raise UsageError(f"Can't add a language to this checkpoint: {family.cannot_extend}. Use a multilingual one.")
    tags, characters = new_tags(family, related), sorted(characters)
    relatives = {
        tag: [family.languages.tag(like, as_target=True)] if (like := related[code]) else family.languages.tags
        for code, tag in tags.items()
        if family.languages.are_tokens
    }
    if tokenizer is None and (characters or relatives):
        tokenizer = edited_tokenizer(family, characters, list(relatives), set())
    elif tokenizer is not None and (absent := relatives.keys() - tokenizer.get_vocab().keys()):
        raise UsageError(
            f"The checkpoint to go on from lacks the tag {absent.pop()}. Make model.new_languages agree with its run."
        )
    metadata = family.metadata
    kept = tuple(dict.fromkeys([*metadata.trimmed_to, *related])) if metadata.trimmed_to else ()
    family = family.with_metadata(languages={**metadata.languages, **tags}, trimmed_to=kept)
    return _with_tokenizer(model, family, tokenizer or family.tokenizer, relatives)


def trim(model: PreTrainedModel | None, family: Family, texts: Mapping[str, Sequence[str]]) -> Family:
    """Removes the tokens that the languages of `texts` don't need, in place, and returns the model's new family.

    Args:
        model: None changes only the family's config.
        family: The model's family so far.
        texts: The sentences of each language to keep. A language may have none.
    """
    if family.cannot_extend:
        raise UsageError(f"Can't trim this checkpoint's vocabulary: {family.cannot_extend}. Leave it whole.")
    tokenizer = edited_tokenizer(family, [], [], unneeded_tokens(family, texts))
    return _with_tokenizer(model, family.with_metadata(trimmed_to=tuple(texts)), tokenizer, {})


def _with_tokenizer(
    model: PreTrainedModel | None, family: Family, tokenizer: PreTrainedTokenizerBase, tags: Mapping[str, Sequence[str]]
) -> Family:
    family.metadata.write(family.config)
    old, new = family.text_tokenizer.vocabulary(), detect_family(family.config, tokenizer).text_tokenizer.vocabulary()
    if new != old:
        fit_config(family.config, old, new)
        if model is not None:
            letters = {one: _like_letters(one, old) for one in new.keys() - old.keys() if len(one) == 1}
            fit_rows(model, old, new, {**letters, **tags}, family.tokenizer.unk_token_id)
    return detect_family(family.config, tokenizer)


def _like_letters(character: str, vocabulary: Mapping[str, int]) -> list[str]:
    """Finds the same letter in the other case and without its accent: `ö` and `O` for `Ö`."""
    forms = dict.fromkeys([character.swapcase(), unicodedata.normalize("NFD", character)[0]])
    return [piece for form in forms for piece in (form, f"▁{form}") if piece in vocabulary]
