"""Decoder-only models: a prompt around X, and then Y and the end token. A tag is the language's English name.

The whole prompt less its last token is the "encoder's input", and that token starts the "decoder".
"""

import copy
import json
import logging
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import product

import numpy as np
import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from hf_zeroshot.models.backbones.base import IGNORED_LABEL
from hf_zeroshot.models.family import NO_TAG, Aliases, AnchoredSentence, Example, Family, LanguageResolver, Sentence
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.prompts import CHAT_PROMPT, PLAIN_PROMPT, checked_prompt, known_prompt
from hf_zeroshot.models.text_tokenizer import TextTokenizer
from hf_zeroshot.runtime.errors import UsageError

# Stands for the user's text while templates are filled, so that none of them ever reads it.
SLOT = "\ue000"
_ANCHOR_LINE = "In {language}, the text to translate reads: " + SLOT + "\n\n"
_LONGEST_TRANSLATION = 512


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    unequal = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(unequal, min(len(first), len(second)))


class CausalFamily(Family):
    scheme = "causal"
    model_types = (
        *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gemma3_text", "hunyuan_v1_dense"),
        *("cohere", "cohere2", "granite", "phi3", "olmo2", "smollm3", "gpt2", "gpt_neox", "mixtral", "qwen3_moe"),
    )
    auto_class = "AutoModelForCausalLM"
    tags_are_tokens = False
    reads_anchors = True
    prompt_length = 40

    def __init__(
        self, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, aliases: Aliases
    ) -> None:
        super().__init__(config, tokenizer, metadata, aliases)
        if not tokenizer.is_fast or tokenizer.eos_token_id is None:
            raise UsageError("A decoder-only model needs a tokenizer.json with an end token. Use another one.")
        if metadata.chat and not tokenizer.chat_template:
            raise UsageError("This model is asked through its chat template. Put chat_template.jinja in its folder.")
        if config.model_type not in self.model_types:
            self.cannot_align = f"hf-zeroshot can't run the layers and the head of a '{config.model_type}' apart"
        self.needs_source_language = metadata.prompt is None or "{source_language}" in metadata.prompt
        # A copy, as the tokenizer's own keeps the settings of whoever called it last.
        self._backend = copy.deepcopy(tokenizer.backend_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = False
        self._longest_translation = min(_LONGEST_TRANSLATION, self.max_positions // 2)
        self._frames: dict[tuple[str, str, str | None], list[str]] = {}
        self._edges: dict[tuple[str, str], tuple[list[int], list[int]]] = {}
        starts = tokenizer.encode("x")[:1] == [tokenizer.bos_token_id]
        self._lead = [tokenizer.bos_token_id] if starts and not metadata.chat else []
        self._separator, self.eos_id = self._around_answer()
        self.pad_id = self.eos_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @classmethod
    def recognises(cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase) -> bool:
        is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not config.is_encoder_decoder
        return is_causal and config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES

    @classmethod
    def make_aliases(
        cls, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, resolver: LanguageResolver
    ) -> Aliases:
        return resolver.named(metadata.languages)

    @classmethod
    def choose_prompt(
        cls, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase, metadata: ModelMetadata, prompt: str | None
    ) -> None:
        is_chat = metadata.chat if metadata.prompt else bool(tokenizer.chat_template)
        asked = None if prompt is None else checked_prompt(prompt, is_chat)
        if metadata.prompt and asked is None:
            return
        known = known_prompt(metadata.base_model or "" if metadata.prompt else config.name_or_path)
        if known and asked and asked.template != known.template:
            cls._warn_of_unused_prompt()
        chosen = known or asked or (CHAT_PROMPT if is_chat else PLAIN_PROMPT)
        metadata.prompt, metadata.chat = chosen.template, chosen.chat

    @staticmethod
    def _warn_of_unused_prompt() -> None:
        logging.getLogger("hf_zeroshot.models").warning(
            "model.prompt is not used: this checkpoint is asked in the words that it was trained with."
        )

    # The prompt as text. Languages are given by their tags.

    def _request(self, source: str, target: str, anchor: str | None) -> object:
        """What the user says, with a `SLOT` for each text."""
        request = str(self.metadata.prompt).format(source_language=source, target_language=target, text=SLOT)
        return request if anchor is None else _ANCHOR_LINE.format(language=anchor) + request

    def _rendered(self, request: object, answer: str | None = None) -> str:
        if not self.metadata.chat:
            return str(request)
        turns = [{"role": "user", "content": request}] + [{"role": "assistant", "content": answer}] * bool(answer)
        try:
            return self.tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=not answer, enable_thinking=False
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise UsageError(f"This model's chat template refuses the request {request!r}: {error}") from None

    def _frame(self, source: str, target: str, anchor: str | None = None) -> list[str]:
        """The prompt before, between and after its texts."""
        if (source, target, anchor) not in self._frames:
            self._frames[source, target, anchor] = self._rendered(self._request(source, target, anchor)).split(SLOT)
        return self._frames[source, target, anchor]

    def _around_answer(self) -> tuple[str, int]:
        """The space before an answer, if any, and the token that ends it."""
        english = self.tag("en")
        ending = self._frame(english, english)[-1]
        if not self.metadata.chat:
            return " " * (not ending[-1:].isspace()), self.tokenizer.eos_token_id
        before, _, after = self._rendered(self._request(english, english, None), SLOT).rpartition(SLOT)
        added = self.tokenizer.added_tokens_decoder
        ends = [token for token in self._encode([after]) if token in added and added[token].content.strip()]
        return " " * before.endswith(ending + " "), ends[0] if ends else self.tokenizer.eos_token_id

    def check(self, source: str, target: str) -> None:
        super().check(source, target)
        self._frame(self.tag(source), self.tag(target))

    # The prompt as ids.

    @cached_property
    def text_tokenizer(self) -> TextTokenizer:
        added = self.tokenizer.added_tokens_decoder
        controls = {row: token.content for row, token in added.items() if token.special or row == self.eos_id}
        return TextTokenizer(self.tokenizer, controls, self.has_two_tokenizers)

    def _encode(self, frame: Sequence[str], *texts: list[int]) -> list[int]:
        """The frame around the texts, tokenised whole since pieces merge across the joins.

        A special token within one of the texts is spelt out.
        """
        whole, spans = frame[0], []
        for ids, after in zip(texts, frame[1:], strict=True):
            text = self._backend.decode(ids, skip_special_tokens=False).strip()
            spans.append((len(whole), len(whole) + len(text), ids))
            whole += text + after
        encoding = self._backend.encode(whole, add_special_tokens=False)
        if not texts:
            return encoding.ids
        tokens: list[int] = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            is_special = token in self.text_tokenizer.control_ids or token == self.tokenizer.unk_token_id
            if is_special and any(start < last and first < end and token not in ids for first, last, ids in spans):
                tokens += self.tokenize([whole[start:end]])[0]
            else:
                tokens.append(token)
        return tokens

    def _edge_ids(self, source: str, target: str) -> tuple[list[int], list[int]]:
        """The prompt's ids before and after the text, less any that merge with it."""
        if (source, target) not in self._edges:
            first, second = (self._encode([text.join(self._frame(source, target))]) for text in "ae")
            opening = first[: _common_length(first, second)]
            closing = first[len(opening) + 1 :][::-1]
            closing = closing[: _common_length(closing, second[::-1])][::-1]
            self._edges[source, target] = self._lead + opening, closing or first[-1:]
        return self._edges[source, target]

    def prompt(self, target: str) -> list[int]:
        return self._edge_ids(self.tag("en"), self.tag(target, as_target=True))[1][-1:]

    def encoder_input(self, x: Sentence, target: str) -> list[int]:
        source, texts, anchor = self.tag(x.language) if self.needs_source_language else NO_TAG, [x.as_source], None
        if isinstance(x, AnchoredSentence) and self.reads_anchors:
            texts, anchor = [x.anchor.as_source, x.as_source], self.tag(x.anchor.language)
        frame, last = self._frame(source, self.tag(target, as_target=True), anchor), self.prompt(target)
        ids = self._encode(frame, *texts)
        if ids[-1:] == last:
            return self._lead + ids[:-1]
        # The prompt's last token has merged with the text.
        return self._lead + self._encode([*frame[:-1], frame[-1].removesuffix(self._backend.decode(last))], *texts)

    def labels(self, y: Sentence) -> list[int]:
        ending = "x" + self._frame(self.tag("en"), self.tag(y.language, as_target=True))[-1]
        context, whole = self._encode([ending]), self._encode([ending + self._separator, ""], y.as_target)
        follows = y.as_target and whole[: len(context)] == context
        return [*(whole[len(context) :] if follows else y.as_target), self.eos_id]

    def decoder_input(self, y: Sentence) -> list[int]:
        return self.prompt(y.language) + self.labels(y)[:-1]

    def stock_row(self, x: Sentence, y: Sentence) -> dict[str, list[int]]:
        prompt, labels = self.encoder_input(x, y.language) + self.prompt(y.language), self.labels(y)
        return {"input_ids": prompt + labels, "labels": [IGNORED_LABEL] * len(prompt) + labels}

    def row_lengths(self, sources: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return sources + 1 + labels

    # Reading a prompt back.

    def _match(self, ids: list[int]) -> tuple[str, str, int, int] | None:
        """The two tags of the prompt that these ids are an `encoder_input` of, and where its text starts and ends."""
        text = self._backend.decode(ids, skip_special_tokens=False)
        named = [tag for tag in self.tags if tag in text and re.search(rf"(?<!\w){re.escape(tag)}(?!\w)", text)]
        matches = []
        for source, target in product(named if self.needs_source_language else [NO_TAG], named):
            opening, closing = self._edge_ids(source, target)
            start = _common_length(ids, opening)
            end = len(ids) - _common_length(ids[start:][::-1], closing[-2::-1])
            if start >= len(opening) - 1:
                matches.append((source, target, start, end))
        return min(matches, key=lambda match: match[3] - match[2], default=None)

    def source_span(self, ids: list[int]) -> tuple[int, int]:
        match = self._match(ids)
        return match[2:] if match and match[2] < match[3] else super().source_span(ids)

    def _halves(self, input_ids: list[int], labels: list[int]) -> tuple[list[int], list[int]]:
        """A `stock_row`'s `encoder_input` and its translation, given the labels that count."""
        ends = (place for place, token in enumerate(labels) if token in self.text_tokenizer.control_ids)
        words = labels[: next(ends, None)]
        starts = (n for n in range(len(input_ids) - len(words), 0, -1) if input_ids[n : n + len(words)] == words)
        return input_ids[: next(starts, 1) - 1], words

    def read_direction(self, input_ids: list[int], labels: list[int]) -> tuple[str | None, str | None]:
        match = self._match(self._halves(input_ids, labels)[0])
        if match is None:
            return None, None
        return self._shortest_code(match[0]) if match[0] else None, self._shortest_code(match[1])

    def read_example(self, input_ids: list[int], labels: list[int], source: str, target: str) -> Example:
        prompt, words = self._halves(input_ids, labels)
        if (match := self._match(prompt)) is None:
            expected = "…".join(self._frame(self.tag(source or target), self.tag(target)))
            raise UsageError(
                f"The zero-shot terms need each row's source, but a row is not {expected!r} with labels on the answer "
                "alone. Give the trainer text in a `translation` column, or tokenise in that form."
            )
        x, y = self.tokenize([self._backend.decode(ids) for ids in (prompt[match[2] : match[3]], words)])
        return Example(Sentence(source, x, x), Sentence(target, y, y))

    # Decoding.

    def prompt_arguments(self, targets: Sequence[str], device: torch.device) -> dict[str, object]:
        return {}

    def adapt_generation(self, generation: GenerationConfig) -> None:
        """A chat model's settings are for conversation: they sample, and their length counts the prompt."""
        generation.do_sample = False
        for name in ("temperature", "top_k", "top_p", "min_p", "typical_p", "max_length"):
            setattr(generation, name, None)
        generation.max_new_tokens = min(
            generation.max_new_tokens or self._longest_translation, self._longest_translation
        )
        ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        ends = [self.eos_id, self.tokenizer.eos_token_id, *ends]
        generation.eos_token_id = list(dict.fromkeys(token for token in ends if token is not None))
        generation.pad_token_id = self.pad_id

    @cached_property
    def _line_ends(self) -> dict[int, str]:
        """The tokens that hold a newline, and what they spell before it."""
        encoding = self._backend.encode("\n", add_special_tokens=False)
        if self._backend.decode(encoding.ids[-1:]) != "\n":
            return {}
        newline = encoding.tokens[-1]
        return {row: token.partition(newline)[0] for token, row in self.vocabulary().items() if newline in token}

    def end_ids(self, configured: Sequence[int]) -> list[int]:
        # A base model that we have not trained goes on to a line of its own making.
        runs_on = not self.metadata.chat and not self.metadata.directions
        return list(dict.fromkeys([self.eos_id, *configured, *(self._line_ends if runs_on else ())]))

    def ended(self, ids: list[int]) -> list[int]:
        if ids[-1] not in self._line_ends:
            return super().ended(ids)
        return [*ids[:-1], *(piece.id for piece in self._backend.model.tokenize(self._line_ends[ids[-1]])), self.eos_id]

    def output_room(self, source_length: int) -> int:
        return max(2, self.max_positions - source_length)

    def stock_call(self, source: str, target: str) -> dict[str, str]:
        """`before` and `after` the text are Python literals of the exact prompt; the others are more arguments."""
        before, after = (
            json.dumps(part, ensure_ascii=False) for part in self._frame(self.tag(source), self.tag(target))
        )
        return {
            "before": before,
            "after": after,
            "tokenize": "" if self._lead else ", add_special_tokens=False",
            "generate": f", do_sample=False, eos_token_id={self.eos_id}, max_new_tokens={self._longest_translation}",
        }
