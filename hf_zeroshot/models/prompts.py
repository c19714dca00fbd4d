"""Words the prompt of a decoder-only model, and puts it around the source."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from string import Formatter
from typing import TYPE_CHECKING, Any

import numpy as np

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.languages import NO_TAG
from hf_zeroshot.models.templates import IGNORED_LABEL, Template
from hf_zeroshot.models.tokenizer import Example, Sentence

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedTokenizerBase

    from hf_zeroshot.models.family import Family

# Stands for the user's text while templates are filled, so that none of them ever reads it.
SLOT = "\ue000"
_FIELDS = {"text", "source_language", "target_language", "target_code"}


@dataclass(frozen=True)
class Prompt:
    """A request for a translation.

    Attributes:
        template: Its wording. None leaves that to the chat template, which is given the two languages' codes.
        chat: Whether it is the user's turn in the chat template.
    """

    template: str | None
    chat: bool

    @property
    def names_source(self) -> bool:
        return self.template is None or "{source_language}" in self.template

    def rendered(
        self, tokenizer: PreTrainedTokenizerBase, source: str, target: str, target_code: str, answer: str | None = None
    ) -> str:
        """Writes the prompt for two tags, with `SLOT` for the text, and for a chat model the answer's turn if given."""
        request: object
        if self.template is None:
            request = [{"type": "text", "source_lang_code": source, "target_lang_code": target, "text": SLOT}]
        else:
            names = {"source_language": source, "target_language": target, "target_code": target_code}
            request = self.template.format(text=SLOT, **names)
        if not self.chat:
            return str(request)
        turns = [{"role": "user", "content": request}]
        if answer:
            turns.append({"role": "assistant", "content": answer})
        try:
            return tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not answer, enable_thinking=False
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise UsageError(f"This model's chat template refuses the request {request!r}: {error}") from None

    def around_answer(self, tokenizer: PreTrainedTokenizerBase, english: str) -> tuple[str, int]:
        """Returns the space before an answer, if there is one, and the token that ends the answer."""
        if not tokenizer.is_fast or tokenizer.eos_token_id is None:
            raise UsageError("A decoder-only model needs a tokenizer.json with an end token. Use another one.")
        if self.chat and not tokenizer.chat_template:
            raise UsageError("This model is asked through its chat template. Put chat_template.jinja in its folder.")
        ending = self.rendered(tokenizer, english, english, "en").rpartition(SLOT)[2]
        if not self.chat:
            return "" if ending[-1:].isspace() else " ", tokenizer.eos_token_id
        before, _, after = self.rendered(tokenizer, english, english, "en", SLOT).rpartition(SLOT)
        added, ids = tokenizer.added_tokens_decoder, tokenizer.encode(after, add_special_tokens=False)
        ends = [token for token in ids if token in added and added[token].content.strip()]
        return " " if before.endswith(ending + " ") else "", ends[0] if ends else tokenizer.eos_token_id


CHAT_PROMPT = Prompt("Translate from {source_language} to {target_language}:\n{text}", chat=True)
PLAIN_PROMPT = Prompt(
    "Translate this from {source_language} to {target_language}:\n{source_language}: {text}\n{target_language}:",
    chat=False,
)


def checked_prompt(template: str, chat: bool) -> str:
    """Validates the recipe's prompt. Without a chat template, one that ends in `{text}` gains a line after it."""
    try:
        fields = [(field, spec, how) for _, field, spec, how in Formatter().parse(template) if field is not None]
    except ValueError as error:
        raise UsageError(f"model.prompt: {error}. Write a brace that is only text twice.") from None
    names = [field for field, spec, how in fields if not spec and not how]
    is_known = len(names) == len(fields) and set(names) <= _FIELDS
    if not is_known or names.count("text") != 1 or "target_language" not in names:
        raise UsageError(
            "model.prompt needs {text} once and {target_language}, and may have {source_language} and {target_code}. "
            "Write any other brace twice."
        )
    if not chat and template.rstrip(" ").endswith("{text}"):
        template += "\n{target_language}:"
    return template


_LONGEST_TRANSLATION = 512
# Sampling, a length that counts the prompt, and penalties that would punish copying a name or a number from it.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_FOR_CONVERSATION = (*_SAMPLING, "max_length", "repetition_penalty", "no_repeat_ngram_size")


@dataclass(frozen=True)
class _Match:
    """The tags of the prompt that some ids hold, and where its text starts and ends."""

    source: str
    target: str
    start: int
    end: int


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


class PromptTemplate(Template):
    """Treats the prompt less its last token as the encoder's input, and that token as the decoder's start."""

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        self.wording = Prompt(family.metadata.prompt, family.metadata.chat)
        self.separator, _ = self.wording.around_answer(family.tokenizer, self.languages.tag("en"))
        self._frames: dict[tuple[str, str], tuple[str, str]] = {}
        self._edges: dict[tuple[str, str], tuple[list[int], list[int]]] = {}

    def check(self, source: str, target: str) -> None:
        super().check(source, target)
        self._frame(self.languages.tag(source), self.languages.tag(target))

    def _frame(self, source_tag: str, target_tag: str) -> tuple[str, str]:
        """Returns the prompt's text before and after the source."""
        if (source_tag, target_tag) not in self._frames:
            code = self.languages.plain_code(target_tag)
            text = self.wording.rendered(self.text_tokenizer.tokenizer, source_tag, target_tag, code)
            before, _, after = text.partition(SLOT)
            self._frames[source_tag, target_tag] = before, after
        return self._frames[source_tag, target_tag]

    # The prompt as ids.

    @property
    def _backend(self) -> Any:
        return self.text_tokenizer.prompt_backend

    @cached_property
    def _lead(self) -> list[int]:
        """The start token, where the tokenizer adds one and no chat template writes it."""
        tokenizer = self.text_tokenizer.tokenizer
        starts = tokenizer.encode("x")[:1] == [tokenizer.bos_token_id]
        return [tokenizer.bos_token_id] if starts and not self.wording.chat else []

    def _encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def _encode_around(self, before: str, ids: list[int], after: str) -> list[int]:
        """Tokenises a sentence and its frame whole, since pieces merge across the joins.

        A special token within the sentence is spelt out.
        """
        text = self._backend.decode(ids, skip_special_tokens=False).strip()
        whole, first, last = before + text + after, len(before), len(before) + len(text)
        encoding, unknown = self._backend.encode(whole, add_special_tokens=False), self.text_tokenizer.unknown_id
        tokens: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_special = token in self.text_tokenizer.control_ids or token == unknown
            if is_special and start < last and first < end and token not in ids:
                tokens += self.text_tokenizer.tokenize([whole[start:end]])[0]
            else:
                tokens.append(token)
        return tokens

    def _edge_ids(self, source_tag: str, target_tag: str) -> tuple[list[int], list[int]]:
        """Returns the prompt's ids before and after the source, less any that merge with it."""
        if (source_tag, target_tag) not in self._edges:
            first, second = (self._encode(text.join(self._frame(source_tag, target_tag))) for text in "ae")
            opening = first[: _common_length(first, second)]
            closing = first[len(opening) + 1 :][::-1]
            closing = closing[: _common_length(closing, second[::-1])][::-1]
            self._edges[source_tag, target_tag] = self._lead + opening, closing or first[-1:]
        return self._edges[source_tag, target_tag]

    def prompt(self, target: str) -> list[int]:
        return self._edge_ids(self.languages.tag("en"), self.languages.tag(target, as_target=True))[1][-1:]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        source_tag = self.languages.tag(x.language) if self.languages.needs_source else NO_TAG
        before, after = self._frame(source_tag, self.languages.tag(target, as_target=True))
        ids, last = self._encode_around(before, x.as_source, after), self.prompt(target)
        if ids[-1:] == last:
            return self._lead + ids[:-1]
        # The prompt's last token has merged with the text.
        return self._lead + self._encode_around(before, x.as_source, after.removesuffix(self._backend.decode(last)))

    def labels(self, y: Sentence) -> list[int]:
        ending = "x" + self._frame(self.languages.tag("en"), self.languages.tag(y.language, as_target=True))[1]
        context, whole = self._encode(ending), self._encode_around(ending + self.separator, y.as_target, "")
        follows = y.as_target and whole[: len(context)] == context
        return [*self.text_tokenizer.without_unknown(whole[len(context) :] if follows else y.as_target), self.eos_id]

    def stock_row(self, x: Sentence, y: Sentence) -> dict[str, list[int]]:
        prompt, labels = self.encoder_input(x, y.language) + self.prompt(y.language), self.labels(y)
        return {"input_ids": prompt + labels, "labels": [IGNORED_LABEL] * len(prompt) + labels}

    def row_lengths(self, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return sources + 1 + labels

    def output_room(self, source_length: int) -> int:
        return max(2, self.max_positions - source_length)

    # Reading a prompt back.

    def _match(self, ids: list[int]) -> _Match | None:
        """Finds the prompt that these ids are an `encoder_input` of."""
        text = self._backend.decode(ids, skip_special_tokens=False)
        present = (tag for tag in self.languages.tags if tag in text)
        named = [tag for tag in present if re.search(rf"(?<!\w){re.escape(tag)}(?!\w)", text)]
        matches = []
        for source, target in product(named if self.languages.needs_source else [NO_TAG], named):
            opening, closing = self._edge_ids(source, target)
            start = _common_length(ids, opening)
            end = len(ids) - _common_length(ids[start:][::-1], closing[-2::-1])
            if start >= len(opening) - 1:
                matches.append(_Match(source, target, start, end))
        return min(matches, key=lambda match: match.end - match.start, default=None)

    def source_span(self, ids: list[int]) -> tuple[int, int]:
        match = self._match(ids)
        return (match.start, match.end) if match and match.start < match.end else super().source_span(ids)

    def _halves(self, input_ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """Splits a `stock_row` into its `encoder_input` and its translation, given the labels that count."""
        ends = (index for index, token in enumerate(labels) if token in self.text_tokenizer.control_ids)
        words = labels[: next(ends, None)]
        starts = (n for n in range(len(input_ids) - len(words), 0, -1) if input_ids[n : n + len(words)] == words)
        return input_ids[: next(starts, 1) - 1], words

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        match, code = self._match(self._halves(input_ids, labels)[0]), self.languages.shortest_code
        if match is None:
            return None, None
        return code(match.source) if match.source else None, code(match.target)

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prompt, words = self._halves(input_ids, labels)
        if (match := self._match(prompt)) is None:
            expected = "…".join(self._frame(self.languages.tag(source or target), self.languages.tag(target)))
            raise UsageError(
                f"The zero-shot terms need each row's source, but a row is not {expected!r} with labels on the answer "
                "alone. Give the trainer text in a `translation` column, or tokenise in that form."
            )
        texts = [self._backend.decode(ids) for ids in (prompt[match.start : match.end], words)]
        x, y = self.text_tokenizer.tokenize(texts)
        return Example(Sentence(source, x, x), Sentence(target, y, y))

    # Decoding.

    @property
    def _longest_translation(self) -> int:
        return min(_LONGEST_TRANSLATION, self.max_positions // 2)

    def adapt_generation(self, generation: GenerationConfig) -> None:
        generation.do_sample = False
        for name in _FOR_CONVERSATION:
            setattr(generation, name, None)
        longest = self._longest_translation
        generation.max_new_tokens = min(generation.max_new_tokens or longest, longest)
        ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        tokenizer = self.text_tokenizer.tokenizer
        ends = [self.eos_id, tokenizer.eos_token_id, *ends]
        generation.eos_token_id = list(dict.fromkeys(token for token in ends if token is not None))
        generation.pad_token_id = self.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @cached_property
    def _line_ends(self) -> dict[int, str]:
        """The tokens that hold a newline, and what they spell before it."""
        encoding = self._backend.encode("\n", add_special_tokens=False)
        if self._backend.decode(encoding.ids[-1:]) != "\n":
            return {}
        newline, vocabulary = encoding.tokens[-1], self.text_tokenizer.vocabulary()
        return {row: token.partition(newline)[0] for token, row in sorted(vocabulary.items()) if newline in token}

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        # A base model goes on to a line of its own making until it has learnt to stop. No translation has a newline.
        return list(dict.fromkeys([self.eos_id, *configured, *(() if self.wording.chat else self._line_ends)]))

    def ended(self, ids: list[int]) -> list[int]:
        if ids[-1] not in self._line_ends:
            return super().ended(ids)
        return [*ids[:-1], *(piece.id for piece in self._backend.model.tokenize(self._line_ends[ids[-1]])), self.eos_id]

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        """Returns `before` and `after`, the prompt as Python literals, and the arguments `tokenize` and `generate`."""
        frame = self._frame(self.languages.tag(source), self.languages.tag(target))
        before, after = (json.dumps(part, ensure_ascii=False) for part in frame)
        return {
            "before": before,
            "after": after,
            "tokenize": "" if self._lead else ", add_special_tokens=False",
            "generate": f", do_sample=False, eos_token_id={self.eos_id}, max_new_tokens={self._longest_translation}",
        }
