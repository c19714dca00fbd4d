"""Finds the names that a translation has lost, since a small decoder can't spell those that it was not trained on."""

import regex

from hf_zeroshot.text.masking import script_of, scripts_of
from hf_zeroshot.text.spans import CLOSING, OPENING, VALUE, MarkedText, Span, Tokenizer

_CAPITALISED = regex.compile(r"(?<!\w)\p{Lu}[\p{L}\p{M}]{2}[\p{L}\p{M}\p{N}]*+(?!\w)")
_CAMEL_CASE = regex.compile(r"\p{Ll}\p{Lu}")
# A capital tells nothing at the start of a sentence or a quotation, nor in a language that gives every noun one.
_WITHIN_SENTENCE = regex.compile(rf"(?<=(?:[\w,;{VALUE}{CLOSING}] |\w['’-]|\b\p{{Lu}}\w{{0,2}}\. ){OPENING}*)")
_CAPITALISES_NOUNS = ("de", "lb")
_FEWEST_PIECES_OF_A_RARE_WORD = 3


def with_lost_names_protected(
    source: MarkedText, translation: str, direction: tuple[str, str], tokenizer: Tokenizer
) -> MarkedText:
    """Makes a span of each rare, capitalised word that the translation lacks, if the target is written in its script.

    A word that may be no name counts only if the translation has a rare, capitalised word that the source lacks.
    """
    lost = _rare_words(source.text, translation, tokenizer)
    has_made_up_name = bool(lost and _rare_words(translation, source.text, tokenizer))
    offsets: list[int] = []
    for word, has_capital_by_habit in lost:
        is_within = _WITHIN_SENTENCE.match(source.text, word.start())
        is_name = direction[0] not in _CAPITALISES_NOUNS if is_within else has_capital_by_habit
        is_name = is_name or has_made_up_name or bool(_CAMEL_CASE.search(word[0]))
        if not is_name or script_of(word[0][0]) not in scripts_of(direction[1]):
            continue
        # A first name and a surname need only one mask.
        if offsets and source.text[offsets[-1] : word.start()] in (" ", "-"):
            offsets[-1] = word.end()
        else:
            offsets += word.span()
    parts = list(source.cut(offsets))
    parts[1::2] = [MarkedText(VALUE, [Span(name.text, VALUE)]) for name in parts[1::2]]
    return MarkedText.joined(parts)


def _rare_words(text: str, other: str, tokenizer: Tokenizer) -> list[tuple[regex.Match[str], bool]]:
    """Finds the capitalised words that `other` lacks, and that the decoder knows neither whole nor in small letters.

    Each comes with whether the tokenizer knows it better with its capital, and so spells it in fewer pieces.
    """
    words = [word for word in _CAPITALISED.finditer(text) if word[0] not in other]
    rows = tokenizer.tokenize([form for word in words for form in (word[0], word[0].lower())])
    return [
        (word, len(ids) < len(in_small_letters))
        for word, ids, in_small_letters in zip(words, rows[::2], rows[1::2], strict=True)
        if len(ids) >= _FEWEST_PIECES_OF_A_RARE_WORD or max(ids, default=0) >= tokenizer.written
        if len(ids) <= len(in_small_letters) or _CAMEL_CASE.search(word[0])
    ]
