"""Turns text into token ids and back, without tags or other control tokens."""

from __future__ import annotations

import copy
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from hf_zeroshot.text.masking import training_text

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

NO_BREAK_SPACES = "\u00a0\u2007\u202f"
_NO_BREAK_SPACE = re.compile(f"[{NO_BREAK_SPACES}]")
_BREAKING_SPACES = re.compile(rf"[^\S{NO_BREAK_SPACES}]+")
# NLLB and others were trained on text with plain punctuation, and have no token for the typographic kind.
PLAIN_SIGNS = {
    **dict.fromkeys("’‘‚‛‹›′ʼ", "'"),
    **dict.fromkeys("“”„‟«»″「」『』《》〈〉", '"'),
    **dict.fromkeys("–—‒―‐‑−", "-"),
    **{"…": "...", "、": ",", "。": "."},
}
_TYPOGRAPHIC = re.compile(f"[{''.join(PLAIN_SIGNS)}]")
# French puts a space inside its quotation marks. German turns the same marks round, and has none.
_INNER_SPACE = re.compile(r"(?:(?<=^«)|(?<=[\s(’']«))\s+|\s+(?=»(?!\w))")
# In a script without spaces, a whole sentence is one word.
_LONGEST_WORD = 1000
_SCORED_PIECE = re.compile(rb'\["(?:[^"\\]|\\.)*",[^\]]+\]')  # in JSON, such as ["▁the",-3.5]


@dataclass(frozen=True, slots=True)
class Sentence:
    """Token ids without tags. The two lists differ only where each side has its own tokenizer."""

    language: str
    as_source: list[int]
    as_target: list[int]


@dataclass(frozen=True, slots=True)
class Example:
    """A source `x` and its translation `y`."""

    x: Sentence
    y: Sentence


def single_spaced(text: str) -> str:
    """Puts one space for each run of white space. No-break spaces are part of the writing, and stay."""
    if text.isascii() or not _NO_BREAK_SPACE.search(text):
        return " ".join(text.split())
    return _BREAKING_SPACES.sub(" ", text).strip()


def writing_backend(backend: Tokenizer, size: int) -> Tokenizer:
    """Returns a tokenizer that spells text in only the first `size` tokens of an encoder's, under the same ids.

    An encoder's own tokenizer forgets what a translation needs: XLM-R's that Chinese commas are wide, and BERT's the
    spaces around punctuation.
    """
    state = backend.model.__getstate__()
    if isinstance(backend.model, models.Unigram):
        # The others are cut out first, since parsing XLM-R's 250,000 pieces takes half a second and 70 MB.
        *_, last = islice(_SCORED_PIECE.finditer(state), size)
        saved = json.loads(state[: last.end()] + state[state.rindex(b"]") :])
        writer = Tokenizer(models.Unigram(list(map(tuple, saved["vocab"])), saved["unk_id"]))
        writer.pre_tokenizer = backend.pre_tokenizer
    else:
        saved = json.loads(state)
        vocabulary = {token: row for token, row in saved["vocab"].items() if row < size}
        pieces = models.WordPiece(vocabulary, unk_token=saved["unk_token"], max_input_chars_per_word=_LONGEST_WORD)
        writer = Tokenizer(pieces)
        writer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    writer.normalizer = normalizers.NFC()
    return writer


class TextTokenizer:
    """Turns text into ids and back. A literal `</s>` or language tag in the text stays text.

    Args:
        tokenizer: The model's.
        tags: The language tags and other control tokens that the tokenizer doesn't count as special, by their ids.
        has_two_tokenizers: Whether a target is tokenised otherwise than a source.
        written: Where the model writes only the first so many tokens, their number.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, tags: Mapping[int, str], has_two_tokenizers: bool, written: int = 0
    ) -> None:
        self.tokenizer, self.written = tokenizer, written
        self.has_two_tokenizers = has_two_tokenizers
        self.unknown_id = tokenizer.unk_token_id
        self.control_ids = frozenset({*tokenizer.all_special_ids, *tags} - {tokenizer.unk_token_id})
        controls = [*tokenizer.all_special_tokens, *tags.values()]
        self._control_text = re.compile("|".join(map(re.escape, controls)))
        # A sign of each, such as `<` or `_`. Text without any is spared a search for hundreds of tags.
        self._control_signs = {min(token, key=str.isalnum) for token in controls if token}
        # Characters met so far, as a source's and as a target's.
        self._held: tuple[set[str], set[str]] = ({" "}, {" "})
        self._lost: tuple[set[str], set[str]] = (set(), set())

    def encode_pair(self, source_text: str, target_text: str, direction: tuple[str, str]) -> Example:
        """Turns a pair's text into ids, with a mask for each placeholder or tag that both sides have.

        Translation gives the model such masks, so every pair that it trains on must come this way.
        """
        return self.encode_pairs([(source_text, target_text)], direction)[0]

    def encode_pairs(self, pairs: Sequence[Sequence[str]], direction: tuple[str, str]) -> list[Example]:
        """Does what `encode_pair` does, faster, for many pairs of one direction."""
        sources, targets = (self.encode_side(pairs, side, language) for side, language in enumerate(direction))
        return list(map(Example, sources, targets))

    def encode_side(self, rows: Sequence[Sequence[str]], side: int, language: str) -> list[Sentence]:
        """Encodes one column of parallel rows, masking the spans that a row has in all its languages."""
        return self.sentences([training_text(row, side, self) for row in rows], language)

    def sentences(self, texts: Sequence[str], language: str) -> list[Sentence]:
        """Encodes texts that stand alone, exactly as they are. For a pair, use `encode_pair`."""
        sources = self.tokenize(texts)
        targets = self.tokenize(texts, as_target=True) if self.has_two_tokenizers else sources
        return [Sentence(language, source, target) for source, target in zip(sources, targets, strict=True)]

    def sentence(self, ids: Sequence[int], language: str, *, is_target: bool) -> Sentence:
        """Finds the sentence within ids that were generated, or tokenised by someone else."""
        words = [token for token in ids if token not in self.control_ids]
        if not self.has_two_tokenizers:
            return Sentence(language, words, words)
        if self.written and is_target and max(words, default=0) >= self.written:
            return self.sentences([self.detokenize(words)], language)[0]
        other = self.tokenize([self.detokenize(words)], as_target=not is_target)[0]
        return Sentence(language, other, words) if is_target else Sentence(language, words, other)

    @property
    def numbered_tags(self) -> dict[str, int]:
        """The tags that M2M100's tokenizer numbers by itself, from the end of its vocabulary."""
        return getattr(self.tokenizer, "lang_token_to_id", {})

    def vocabulary(self) -> dict[str, int]:
        return {**self.tokenizer.get_vocab(), **self.numbered_tags}

    @cached_property
    def prompt_backend(self) -> Any:
        """A copy of the fast tokenizer that reads special tokens as such. The original keeps its last settings."""
        backend = copy.deepcopy(self.tokenizer.backend_tokenizer)
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = False
        return backend

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]:
        """Returns the ids of each text alone, without tags or an end token."""
        return self._encode([self._spaced(self._plain(text), as_target) for text in texts], as_target)

    def lost_characters(self, text: str, *, as_target: bool = False) -> set[str]:
        """Finds the characters that become `<unk>`, vanish, or turn into others, as `²` does into `2`."""
        held, lost = self._held[as_target], self._lost[as_target]
        if held.issuperset(text):
            return set()
        for character in set(text) - held - lost:
            (held if self._holds(character, as_target) else lost).add(character)
        return lost.intersection(text)

    def has_unknown(self, text: str) -> bool:
        """Tells whether any of the text becomes `<unk>`."""
        return self.unknown_id in self._encode([self._plain(text)], as_target=False)[0]

    def writes_unknown(self, ids: Sequence[int]) -> bool:
        """Tells whether an output has `<unk>`. Where that token also ends the output, the end does not count."""
        return self.unknown_id in ids[:-1]

    def composes_accents(self) -> bool:
        """Tells whether the tokenizer joins an accent to its letter, whichever way the text is written."""
        decomposed, composed = self._encode(["e\u0301", "\u00e9"], as_target=False)
        return decomposed == composed

    def _holds(self, character: str, as_target: bool) -> bool:
        # SentencePiece's sign for a space comes back as a space, and half a surrogate pair can't be encoded.
        if character == "▁" or unicodedata.category(character) == "Cs":
            return False
        if self.has_plain_form(character):
            return True
        # Without decoding, which a source's own vocabulary may not allow.
        folded = unicodedata.normalize("NFKC", character)
        forms = [character, character * 2, f"a{character}a", "a a", f"a{folded}a"]
        alone, twice, within, as_space, as_folded = self._encode(forms, as_target)
        is_folded = folded != character and within == as_folded
        return not (self.unknown_id in alone or alone == twice or within == as_space or is_folded)

    @cached_property
    def _plain_signs(self) -> dict[int, str]:
        """The typographic signs that the vocabulary lacks, each with its plain form, if it has that."""
        lacking = self.unknown_characters({*PLAIN_SIGNS, *"".join(PLAIN_SIGNS.values())})
        return {ord(sign): plain for sign, plain in PLAIN_SIGNS.items() if sign in lacking and plain[0] not in lacking}

    def _plain(self, text: str) -> str:
        if text.isascii() or not _TYPOGRAPHIC.search(text):
            return text
        if ord("«") in self._plain_signs:
            text = _INNER_SPACE.sub("", text)
        return text.translate(self._plain_signs)

    def unknown_characters(self, characters: Iterable[str]) -> set[str]:
        """Picks those that have no token as a source or as a target, whether or not they have a plain form."""
        visible = [one for one in characters if not one.isspace() and one != "▁"]
        sides = [self._encode(visible, as_target) for as_target in (False, True)]
        return {one for rows in sides for one, row in zip(visible, rows, strict=True) if self.unknown_id in row}

    def has_plain_form(self, character: str) -> bool:
        """Tells whether a sign that the vocabulary lacks reaches the model as a plainer one, such as ’ as '."""
        return ord(character) in self._plain_signs

    def without_unknown(self, ids: list[int]) -> list[int]:
        """Takes `<unk>` out of a target, since a model that learns to write it loses characters."""
        return [token for token in ids if token != self.unknown_id] if self.unknown_id in ids else ids

    def _spaced(self, text: str, as_target: bool) -> str:
        if not text.isascii():
            for space in self.lost_characters("".join(_NO_BREAK_SPACE.findall(text)), as_target=as_target):
                text = text.replace(space, " ")
        return single_spaced(text)

    @cached_property
    def _writer(self) -> Tokenizer:
        return writing_backend(self.tokenizer.backend_tokenizer, self.written)

    def _encode(self, texts: list[str], as_target: bool) -> list[list[int]]:
        if as_target and self.written:
            rows = [encoding.ids for encoding in self._writer.encode_batch_fast(texts)]
        elif self.tokenizer.is_fast:
            # Faster than through the wrapper, which sets these three again at each of its own calls.
            backend = self.tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = True
            rows = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        else:
            side = {"text_target" if as_target and self.has_two_tokenizers else "text": texts}
            options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
            rows = self.tokenizer(**side, **options)["input_ids"] if texts else []
        return [row if self.control_ids.isdisjoint(row) else self._spelt_out(row) for row in rows]

    def _spelt_out(self, row: list[int]) -> list[int]:
        # Unigram vocabularies hold control tokens as ordinary pieces, which text can match.
        spelt = []
        for token in row:
            if token in self.control_ids:
                spelt += self.tokenizer.convert_tokens_to_ids(list(self.tokenizer.convert_ids_to_tokens(token)))
            else:
                spelt.append(token)
        return spelt

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text that the ids spell, less control tokens."""
        words = [token for token in ids if token not in self.control_ids]
        text = self.tokenizer.decode(words, skip_special_tokens=True)
        while not self._control_signs.isdisjoint(text) and self._control_text.search(text):
            text = self._control_text.sub("", text)
        return single_spaced(text)
