"""Grows or trims the vocabulary of a model and its tokenizer together."""

import atexit
import json
import re
import shutil
import tempfile
import unicodedata
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from itertools import chain, product
from pathlib import Path
from typing import Any

import babel
import numpy as np
import torch
from sentencepiece import sentencepiece_model_pb2 as spm
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.languages import full_english_name, parse_code
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family, has_pretrained_encoder, text_config
from hf_zeroshot.models.languages import NO_TAG, alias_key
from hf_zeroshot.models.loading import move_encoder_rows
from hf_zeroshot.text.address import FORMALITIES, with_mark
from hf_zeroshot.text.masking import script_of

# Adds tokens to a tokenizer and removes others, by editing its files. The result is of the same stock class.

# Loses to any piece that a unigram model already has.
RARE_PIECE_SCORE = -30.0


def edited_tokenizer(
    family: Family, characters: Sequence[str], tags: Sequence[str], dropped: AbstractSet[str]
) -> PreTrainedTokenizerBase:
    """Returns the family's tokenizer with new characters and tags, and without the dropped tokens.

    The remaining tokens keep their order.
    """
    # A SentencePiece tokenizer reads its files again whenever it is saved or copied.
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    family.tokenizer.save_pretrained(folder)
    vocabulary = family.text_tokenizer.vocabulary()
    gone = sorted(vocabulary[token] for token in dropped)
    pieces = list(tags) if family.kind.tags_are_typed else []

    def moved(row: int) -> int:
        return row - bisect_left(gone, row)

    config = _read(folder / "tokenizer_config.json")
    added = {int(row): token for row, token in config.get("added_tokens_decoder", {}).items()}
    if family.tokenizer.is_fast:
        _edit_tokenizer_json(folder / "tokenizer.json", list(characters), pieces, dropped, moved)
        added = {moved(row): token for row, token in added.items()}
        for name in set(family.tokenizer.vocab_files_names.values()) - {"tokenizer.json", "tokenizer_config.json"}:
            (folder / name).unlink(missing_ok=True)
    elif (folder / "vocab.json").is_file():
        before, after = _edit_sentencepiece(folder, list(characters), pieces, dropped)
        # M2M100 numbers its tags from the end of its vocabulary, so they move. Listing them keeps their ids taken.
        numbered = {row: {"content": tag, "special": True} for tag, row in family.text_tokenizer.numbered_tags.items()}
        added = {(row + after - before if row >= before else moved(row)): t for row, t in (numbered | added).items()}
    else:
        raise UsageError(f"Can't change the vocabulary of a {type(family.tokenizer).__name__}. Leave it as it is.")
    if added:
        _write(folder / "tokenizer_config.json", config | {"added_tokens_decoder": added})
    (folder / "added_tokens.json").unlink(missing_ok=True)
    tokenizer = type(family.tokenizer).from_pretrained(folder)
    if tags and not pieces:
        tokenizer.add_special_tokens({"extra_special_tokens": list(tags)}, replace_extra_special_tokens=False)
    return tokenizer


def merges_pieces(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Tells whether a tokenizer builds each piece from two shorter ones, as BPE does."""
    if tokenizer.is_fast:
        return type(tokenizer.backend_tokenizer.model).__name__ == "BPE"
    models = [getattr(tokenizer, name) for name in ("sp_model", "spm_source", "spm_target") if hasattr(tokenizer, name)]
    kinds = [spm.ModelProto.FromString(model.serialized_model_proto()).trainer_spec.model_type for model in models]
    return spm.TrainerSpec.BPE in kinds


def _read(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def _write(path: Path, content: object) -> None:
    path.write_text(json.dumps(content), encoding="utf-8")


def _edit_tokenizer_json(
    path: Path, characters: list[str], tags: list[str], dropped: AbstractSet[str], moved: Callable[[int], int]
) -> None:
    """Adds characters as pieces of the subword model, since an added token would cut the word that it is in."""
    saved = _read(path)
    model = saved["model"]
    # Added tokens join the model's own list first, so that they keep their place.
    in_order = sorted(saved["added_tokens"], key=lambda token: token["id"])
    added = [token["content"] for token in in_order if token["id"] >= len(model["vocab"]) and characters + tags] + tags
    if isinstance(model["vocab"], dict):
        model["vocab"] = {token: moved(row) for token, row in model["vocab"].items() if token not in dropped}
        for token in added + characters:
            model["vocab"].setdefault(token, len(model["vocab"]))
    else:
        model["vocab"] = [entry for entry in model["vocab"] if entry[0] not in dropped]
        model["vocab"] += [[token, 0.0] for token in added] + [[one, RARE_PIECE_SCORE] for one in characters]
    if "merges" in model:
        model["merges"] = [pair for pair in model["merges"] if dropped.isdisjoint([*pair, "".join(pair)])]
    renumber_tokenizer_json(saved, moved)
    _write(path, saved)


def renumber_tokenizer_json(saved: dict[str, Any], moved: Callable[[int], int]) -> None:
    """Changes every id that a fast tokenizer's file has outside its vocabulary."""
    if saved["model"].get("unk_id") is not None:
        saved["model"]["unk_id"] = moved(saved["model"]["unk_id"])
    for token in saved["added_tokens"]:
        token["id"] = moved(token["id"])
    saved["padding"] = None
    _move_processor_ids(saved["post_processor"] or {}, moved)


def _move_processor_ids(processor: dict[str, Any], moved: Callable[[int], int]) -> None:
    for part in processor.get("processors", ()):
        _move_processor_ids(part, moved)
    for role in {"cls", "sep"} & processor.keys():
        processor[role][1] = moved(processor[role][1])
    for token in processor.get("special_tokens", {}).values():
        token["ids"] = list(map(moved, token["ids"]))


def _edit_sentencepiece(
    folder: Path, characters: list[str], tags: list[str], dropped: AbstractSet[str]
) -> tuple[int, int]:
    """Edits the SentencePiece models and the vocabulary beside them, and returns its size before and after."""
    for path in (*folder.glob("*.spm"), *folder.glob("*.bpe.model")):
        proto = spm.ModelProto.FromString(path.read_bytes())
        kept = [piece for piece in proto.pieces if piece.piece not in dropped or piece.type != piece.NORMAL]
        present, lowest = {piece.piece for piece in kept}, min(piece.score for piece in proto.pieces)
        kept += [spm.ModelProto.SentencePiece(piece=one, score=lowest) for one in characters if one not in present]
        proto.ClearField("pieces")
        proto.pieces.extend(kept)
        path.write_bytes(proto.SerializeToString())
    old = _read(folder / "vocab.json")
    tokens = dict.fromkeys([token for token in sorted(old, key=old.get) if token not in dropped] + characters + tags)
    _write(folder / "vocab.json", {token: row for row, token in enumerate(tokens)})
    return len(old), len(tokens)


# Fits a model to a tokenizer that has gained or lost tokens: the one operation behind growing and trimming.

_ID_SETTINGS = ("_token_id", "_token_index", "bad_words_ids", "suppress_tokens")
# Wherever the model would write <unk>, a new character then scores a little higher.
_LEAD_OVER_UNKNOWN = 0.05
_CHARACTER_SPREAD = 0.5


def fit_config(config: PretrainedConfig, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    """Gives a config the new vocabulary's size and token ids. Spare rows that no token uses remain."""
    sizes = text_config(config)
    rows = sizes.vocab_size
    # A tokenizer may list tokens that the model has no rows for, as Gemma 3's does for images.
    used = (row for token, row in new.items() if old.get(token, 0) < rows)
    sizes.vocab_size = max(rows - len(old.keys() - new.keys()), max(used) + 1)
    if getattr(config, "decoder_vocab_size", None):
        config.decoder_vocab_size = config.vocab_size
    for part in {id(part): part for part in (config, sizes)}.values():
        _move_ids(part, old, new)


@torch.no_grad()
def fit_rows(
    model: PreTrainedModel,
    old: Mapping[str, int],
    new: Mapping[str, int],
    relatives: Mapping[str, Sequence[str]],
    unknown_row: int | None,
) -> None:
    """Rebuilds each matrix that has a row for every token, in place, after `fit_config` on the model's config.

    Args:
        model: A model for the `old` vocabulary.
        old: The row of each token before.
        new: The row of each token from now on.
        relatives: For a new token, the old ones whose mean it starts from. Without any, it starts at random.
        unknown_row: The old row of `<unk>`. The model has learnt to read and write that where a missing character
            belongs, so new characters start around it, and their relatives only tell them apart.
    """
    matrices, size = backbone_of(model).embeddings(), text_config(model.config).vocab_size
    # A spare row copies the last one, which is spare too.
    sources = torch.full((size,), len(matrices[0]) - 1)
    kept = {row: old[token] for token, row in new.items() if old.get(token, len(matrices[0])) < len(matrices[0])}
    sources[list(kept)] = torch.tensor(list(kept.values()))
    added = {row: [old[one] for one in relatives.get(token, ())] for token, row in new.items() if token not in old}
    characters = [row for token, row in new.items() if row in added and len(token) == 1]
    generator = torch.Generator().manual_seed(0)

    def rebuilt(matrix: Tensor) -> Tensor:
        rows = matrix[sources]
        if added:
            spread, mean = torch.std_mean(matrix, dim=0)
        for row, origins in added.items():
            noise = torch.randn(mean.shape, generator=generator).to(matrix)
            rows[row] = matrix[origins].mean(0) if origins else mean + spread * noise
        if characters and unknown_row is not None:
            centre = matrix[unknown_row] + _LEAD_OVER_UNKNOWN * (matrix[unknown_row] - mean)
            rows[characters] = centre + _CHARACTER_SPREAD * (rows[characters] - rows[characters].mean(0))
        return rows

    # In place, so that matrices stay tied or apart as they were.
    for matrix in matrices:
        matrix.data = rebuilt(matrix)
    for module in model.modules():
        if any(getattr(module, "weight", None) is matrix for matrix in matrices):
            _fit_module(module, old, new)
            if getattr(module, "bias", None) is not None:
                module.bias.data = rebuilt(module.bias)
        if "vocab_size" in vars(module):
            module.vocab_size = size
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias = rebuilt(model.final_logits_bias[0]).unsqueeze(0)
    _move_ids(model.generation_config, old, new)


def _fit_module(module: nn.Module, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    if isinstance(module, nn.Embedding):
        module.num_embeddings = len(module.weight)
        module.padding_idx = next((new.get(token) for token, row in old.items() if row == module.padding_idx), None)
    elif isinstance(module, nn.Linear):
        module.out_features = len(module.weight)


def _move_ids(settings: object, old: Mapping[str, int], new: Mapping[str, int]) -> None:
    """Renumbers the tokens that a config names. A dropped token leaves its list, and a word with one leaves whole."""
    moves = {row: new.get(token) for token, row in old.items()}

    def moved(value: Any) -> Any:
        if not isinstance(value, list):
            return moves.get(value, value)
        items = [list(map(moved, item)) if isinstance(item, list) else moved(item) for item in value]
        return [item for item in items if item is not None and (not isinstance(item, list) or None not in item)] or None

    for name, value in list(vars(settings).items()):
        if name.endswith(_ID_SETTINGS) and value is not None:
            setattr(settings, name, moved(value))


# Works out what a checkpoint lacks for some languages: tags, and characters that its tokenizer can't write.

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
    tokenizer, unknown = family.tokenizer, family.text_tokenizer.unknown_characters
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

    None is returned if all are strays. Nor does a large vocabulary gain punctuation that has a plain form: it was
    built on plain text, and one new row makes the optimiser keep its state for the whole matrix, 4 GB for NLLB.
    """
    counts = missing_characters(family, texts)
    letters = {one for one in counts if unicodedata.category(one).startswith(_WRITING)}
    if family.vocabulary_size > _LARGE_VOCABULARY:
        letters = {one for one in letters if not family.text_tokenizer.has_plain_form(one)}
    return letters if any(counts[one] >= _LEAST_FRACTION * len(texts) for one in letters) else set()


# Chooses the tokens that some languages need, so that the rest of a vocabulary can go.

_TEXTS_AT_ONCE = 10_000
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_LONGEST_NGRAM = 4
# A stray foreign name does not make its script the language's.
LEAST_SCRIPT_FRACTION = 0.002
# How much a piece's spelling counts, beside how common it is in the tokenizer's own training text.
_SPELLING_WEIGHT = 0.3
# A sample with this many distinct pieces may lose this fraction of the rare ones. A richer one may lose more.
_SMALL_SAMPLE, _LOST_FRACTION, _MOST_LOST = 3000, 0.004, 0.25
_GROWTH_OF_LOSS = 2.7


def unneeded_tokens(family: Family, texts: Mapping[str, Sequence[str]]) -> set[str]:
    """Finds the tokens that the given languages can do without.

    What stays: special tokens and tags, every single character or byte, numbers and punctuation, every token of the
    texts and of the prompts, the pieces that other text in those languages is likely to use, and what merges need.

    Args:
        family: Whose vocabulary to trim.
        texts: The sentences of each language to keep. A language may have none.
    """
    vocabulary = family.text_tokenizer.vocabulary()
    pieces = [""] * (max(vocabulary.values()) + 1)
    for piece, row in vocabulary.items():
        pieces[row] = piece
    needed = np.array([_is_basic(piece) for piece in pieces])
    needed[[*family.text_tokenizer.control_ids, *family.tokenizer.added_tokens_decoder]] = True
    needed[list(_prompt_ids(family, list(texts)))] = True
    needed[: family.text_tokenizer.written] = True
    spelling, scripts = _Spelling(pieces), _Scripts(family, pieces)
    for language, sentences in texts.items():
        sentences = [*sentences, *_names_in(language)]
        if not sentences:
            raise UsageError(
                f"Can't trim the vocabulary: there is no text in '{language}' to show which tokens it needs. "
                "Add some to data.monolingual."
            )
        counts = np.zeros(len(pieces), np.int64)
        for rows in _token_rows(family, sentences, language, list(texts)):
            counts += np.bincount(np.fromiter(chain.from_iterable(rows), np.int64), minlength=len(pieces))
        needed |= (counts > 0) | spelling.likely_pieces(counts, scripts.pieces_within(counts))
    kept = {pieces[row] for row in np.flatnonzero(needed)}
    return vocabulary.keys() - (_with_parts(kept, vocabulary) if merges_pieces(family.tokenizer) else kept)


def _is_basic(piece: str) -> bool:
    """Tells whether any language may need a piece: a character, a byte, or ASCII without letters."""
    # The signs that stand for a space and a newline.
    bare = piece.strip("▁ĠĊ")
    return len(piece) == 1 or bool(_BYTE.fullmatch(piece)) or (bare.isascii() and not any(map(str.isalpha, bare)))


def _names_in(language: str) -> list[str]:
    """Returns what a language calls countries, languages, currencies and months: words that a corpus may lack."""
    try:
        code = parse_code(language)
        locale = babel.Locale.parse(f"{code.base}_{code.written_in}" if code else language)
    except (ValueError, babel.UnknownLocaleError):
        return []
    tables = (locale.territories, locale.languages, locale.currencies, locale.months["format"]["wide"])
    return [name for table in tables for name in table.values()]


def _prompt_ids(family: Family, languages: Sequence[str]) -> set[int]:
    ids: set[int] = set()
    for source, target in product(languages, filter(family.languages.can_write, languages)):
        marked = [with_mark("a", form, target) for form in FORMALITIES]
        for x in family.text_tokenizer.sentences([*marked, "X1"], source):
            ids.update(family.template.encoder_input(x, target), family.template.prompt(target))
    return ids


def _token_rows(
    family: Family, sentences: Sequence[str], language: str, languages: Sequence[str]
) -> Iterator[Iterable[list[int]]]:
    """Yields the sentences' ids in every form that the model may meet them in."""
    tokenizer, template = family.text_tokenizer, family.template
    for start in range(0, len(sentences), _TEXTS_AT_ONCE):
        texts = sentences[start : start + _TEXTS_AT_ONCE]
        plain = tokenizer.sentences(texts, language)
        masked = tokenizer.encode_side([(text, text) for text in texts], 0, language)
        forms = [*plain, *(x for x, before in zip(masked, plain, strict=True) if x != before)]
        yield [x.as_source for x in forms] + [x.as_target for x in forms if x.as_target != x.as_source]
    if not family.config.is_encoder_decoder:
        # A sentence's first and last words merge with the prompt, or with a mark of formality.
        edges = sorted({word for text in sentences for word in text.split()[:1] + text.split()[-1:]})
        words = tokenizer.sentences([*edges, *(f"X: {word}" for word in edges)], language)
        target = next(filter(family.languages.can_write, languages))
        yield [template.encoder_input(x, target) + template.labels(x) for x in words]


def _with_parts(kept: set[str], vocabulary: Mapping[str, int]) -> set[str]:
    """Adds every two pieces that a kept one can be merged from, and theirs in turn."""
    kept, waiting = set(kept), list(kept)
    while waiting:
        piece = waiting.pop()
        for cut in range(1, len(piece)):
            if piece[:cut] in vocabulary and piece[cut:] in vocabulary:
                parts = {piece[:cut], piece[cut:]} - kept
                kept |= parts
                waiting += parts
    return kept


class _Scripts:
    """Knows which scripts each piece of a vocabulary is written in."""

    def __init__(self, family: Family, pieces: Sequence[str]) -> None:
        decoder = family.tokenizer.backend_tokenizer.decoder if family.tokenizer.is_fast else None
        texts = (decoder.decode([piece]) for piece in pieces) if decoder else pieces
        numbers: dict[frozenset[str], int] = {}
        self._kinds = np.array([numbers.setdefault(frozenset(map(script_of, text)), len(numbers)) for text in texts])
        self._scripts = list(numbers)

    def pieces_within(self, counts: np.ndarray) -> np.ndarray:
        """Marks the pieces that have no other scripts than a text with these counts of each piece is written in."""
        totals = np.bincount(self._kinds, counts)
        usual = [self._scripts[kind] for kind in np.flatnonzero(totals >= LEAST_SCRIPT_FRACTION * totals.sum())]
        used = {""}.union(*usual)
        return np.array([scripts <= used for scripts in self._scripts])[self._kinds]


class _Spelling:
    """Judges from their character n-grams which of a vocabulary's pieces belong to a language."""

    def __init__(self, pieces: Sequence[str]) -> None:
        lowered = [piece.lower() or " " for piece in pieces]
        lengths = np.array(list(map(len, lowered)))
        codes = np.frombuffer("".join(lowered).encode("utf-32-le", "replace"), np.uint32).astype(np.int64)
        self._rows = np.repeat(np.arange(len(pieces)), lengths)
        offsets = np.arange(len(codes)) - (np.cumsum(lengths) - lengths)[self._rows]
        # For each order, a hash of what precedes each character in its piece, and of that with the character.
        self._buckets = 2 * len(codes) + 10_001
        self._ngrams, context = [], np.zeros_like(codes)
        for _ in range(_LONGEST_NGRAM):
            ngram = (context * 1_000_003 + codes) % self._buckets
            self._ngrams.append((context, ngram))
            context = np.where(offsets > 0, np.roll(ngram, 1), 0)
        # Tokenizers list their pieces from the commonest down.
        self._commonness = -np.log(np.arange(len(pieces)) + 10)

    def _log_likelihoods(self, examples: np.ndarray) -> np.ndarray:
        """Scores every piece under an interpolated n-gram model of the pieces that `examples` marks."""
        counted, probabilities = examples[self._rows], np.full(len(self._rows), 1e-3)
        for context, ngram in self._ngrams:
            contexts, ngrams = (np.bincount(ids[counted], minlength=self._buckets)[ids] for ids in (context, ngram))
            probabilities = (ngrams + 8 * probabilities) / (contexts + 8)
        return np.bincount(self._rows, np.log(probabilities))

    def likely_pieces(self, counts: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Marks the candidates that more text in a language would use, given how often a sample has each piece.

        The sample's rarest pieces resemble those that it happens to lack. Half of them are hidden from the model,
        and the bar is set where nearly all of those pass.
        """
        seen = np.flatnonzero((counts > 0) & candidates)
        hidden = seen[counts[seen] <= np.quantile(counts[seen], 0.25)][::2]
        examples = counts > 0
        examples[hidden] = False
        resemblance = self._log_likelihoods(examples) - self._log_likelihoods(candidates)
        scores = self._commonness + _SPELLING_WEIGHT * resemblance
        lost = min(_MOST_LOST, _LOST_FRACTION * (len(seen) / _SMALL_SAMPLE) ** _GROWTH_OF_LOSS)
        return candidates & (scores >= np.quantile(scores[hidden], lost))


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
    family = family.with_metadata(**vars(family.metadata.with_languages(tags)))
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
    family = family.with_metadata(trimmed_to=tuple(texts))
    family = family.with_metadata(**vars(family.metadata.keeping(family.languages.is_kept)))
    if not has_pretrained_encoder(family.config):
        return _with_tokenizer(model, family, tokenizer, {})
    # The decoder's tokens all stay, and so keep their ids.
    family.metadata.write(family.config)
    family.config.encoder.vocab_size = len(tokenizer)
    if model is not None:
        move_encoder_rows(model.encoder, family.tokenizer, tokenizer.get_vocab())
    return detect_family(family.config, tokenizer)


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
