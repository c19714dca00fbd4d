"""Text as token ids and back, without tags or other control tokens."""

import re
from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerBase


class Codec:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, tags: Mapping[int, str], has_two_tokenizers: bool) -> None:
        self.tokenizer = tokenizer
        self.has_two_tokenizers = has_two_tokenizers
        self.control_ids = frozenset({*tokenizer.all_special_ids, *tags} - {tokenizer.unk_token_id})
        self._control_text = re.compile("|".join(map(re.escape, [*tokenizer.all_special_tokens, *tags.values()])))

    def tokenize(self, texts: Sequence[str], *, as_target: bool = False) -> list[list[int]]:
        """Ids of the text alone. A literal `</s>` or tag in it stays text."""
        texts = [" ".join(text.split()) for text in texts]
        if self.tokenizer.is_fast:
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
        words = [token for token in ids if token not in self.control_ids]
        text = self.tokenizer.decode(words, skip_special_tokens=True)
        removed = 1
        while removed:
            text, removed = self._control_text.subn("", text)
        return " ".join(text.split())
