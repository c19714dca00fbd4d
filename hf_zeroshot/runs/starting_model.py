"""Prepares the model that a recipe's training starts from: new, pretrained, or another run's."""

import logging
import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, NllbTokenizer, PretrainedConfig, PreTrainedModel

from hf_zeroshot.common.cache import cached_folder, fingerprint
from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.common.devices import on_main_process
from hf_zeroshot.common.directions import languages_of
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.data.batches import collate
from hf_zeroshot.data.corpus import unsampled_characters
from hf_zeroshot.data.pairs import Pairs, evenly_spaced
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.decoding.hypotheses import id_list
from hf_zeroshot.losses.objective import Step
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.creation import learn_tokenizer, new_config
from hf_zeroshot.models.families import detect_family
from hf_zeroshot.models.family import Family, has_pretrained_encoder, is_bare_encoder, text_config
from hf_zeroshot.models.loading import inherited, load_config, load_model, load_tokenizer
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.models.pretrained_encoder import assembled, planned_config, planned_family
from hf_zeroshot.models.tokenizer import Example
from hf_zeroshot.models.vocabulary import grow, missing_characters, missing_letters, trim
from hf_zeroshot.recipe.schema import NEW_VOCAB_SIZE, SCORED_SPLITS, SPLITS, Model, Recipe

logger = logging.getLogger(__name__)

# How many sentences of each language are searched for missing characters, and for the tokens to keep.
_SPELLING_SENTENCES = 200_000
_TRIMMING_SENTENCES = 5_000_000
# Changes whenever a tokenizer is learnt otherwise, so that none is taken from an older cache.
_TOKENIZER_VERSION = 2


@dataclass(frozen=True)
class StartingModel:
    """A model that is ready to train, in float32.

    Attributes:
        new_rows: The embedding rows that were added, which learn even where embeddings are frozen.
        saved_dtype: The precision to save it in when training ends.
    """

    model: PreTrainedModel
    family: Family
    new_rows: list[int]
    saved_dtype: torch.dtype = torch.float32


def is_made_to_measure(recipe: Recipe) -> bool:
    """Tells whether the model, or its decoder, is new, so that its shape is chosen before it is made."""
    name = recipe.model.name_or_path
    return name is None or is_bare_encoder(load_config(name))


def starting_model(recipe: Recipe, data: TrainingData, checkpoint: Path | None) -> StartingModel:
    """Builds or loads the recipe's model.

    Args:
        recipe: The run's.
        data: Its training data, which decides the vocabulary.
        checkpoint: One to resume or continue from, whose vocabulary is then taken as it is. Where the model began
            as a pretrained one, loading this checkpoint's weights is left to the trainer.
    """
    settings, name = recipe.model, recipe.model.name_or_path
    if name is None:
        family = _new_family(recipe, data, checkpoint)
        if checkpoint:
            model = load_model(checkpoint, family.config, torch.float32)
        else:
            model = AutoModelForSeq2SeqLM.from_config(family.config)
        family = detect_family(model.config, family.tokenizer, prompt=settings.prompt)
    elif _starts_from_encoder(name, settings):
        family = _encoder_family(name, recipe, data, checkpoint)
        model = assembled(settings, family)
        family.metadata.write(model.config)
        family = detect_family(model.config, family.tokenizer)
        if settings.trim_vocabulary and not checkpoint:
            family = _trimmed(model, family, recipe, data)
    else:
        return _pretrained(name, recipe, data, checkpoint)
    return StartingModel(model, _with_languages(family, recipe, data), [])


def starting_family(recipe: Recipe, data: TrainingData) -> Family:
    """Returns the family of `starting_model`, without loading any weights."""
    settings, name = recipe.model, recipe.model.name_or_path
    earlier = Path(recipe.training["continue_from"]) if recipe.training.get("continue_from") else None
    if name is None:
        family = _new_family(recipe, data, earlier)
    elif _starts_from_encoder(name, settings):
        family = _encoder_family(name, recipe, data, earlier)
        if settings.trim_vocabulary and not earlier:
            family = _trimmed(None, family, recipe, data)
    else:
        family = _with_vocabulary(None, _checkpoint_family(name, settings), recipe, data, earlier)
    return _with_languages(family, recipe, data)


def trim_to_recipe(model: PreTrainedModel, family: Family, recipe: Recipe) -> Family:
    """Trims a model's vocabulary to a recipe's languages, in place, and returns the family with the new tokenizer."""
    data = TrainingData(recipe)
    data.read()
    data.check_languages(family)
    return _trimmed(model, family, recipe, data)


def _embedded_tokens(family: Family) -> int:
    return family.config.encoder.vocab_size if has_pretrained_encoder(family.config) else family.vocabulary_size


def _letters_to_add(family: Family, data: TrainingData, texts: Mapping[str, Sequence[str]]) -> set[str]:
    """Finds the characters of the target languages that training will add to this family's tokenizer."""
    if family.cannot_extend:
        return set()
    targets = {target for _, target in (*data.directions, *data.wanted_directions(data.directions))} & texts.keys()
    return set().union(*(missing_letters(family, texts[code]) for code in targets))


def _with_added_letters(family: Family, added: set[str], texts: Mapping[str, Sequence[str]]) -> Family:
    """Notes which of the added characters each language has, so that no other language is written with them."""
    letters = dict(family.metadata.added_letters)
    for language, sentences in texts.items():
        code, text = family.languages.code(language), "".join(sentences)
        if own := added.intersection(text + unicodedata.normalize("NFKC", text) + letters.get(code, "")):
            letters[code] = "".join(sorted(own))
    family = family.with_metadata(added_letters=letters)
    family.metadata.write(family.config)
    return family


def _new_family(recipe: Recipe, data: TrainingData, checkpoint: Path | None) -> Family:
    settings = recipe.model
    if checkpoint:
        config = _continued_config(checkpoint, settings)
        tokenizer = load_tokenizer(checkpoint, config)
    else:
        tokenizer = on_main_process(lambda: _learnt_tokenizer(recipe, data))
        config = new_config(settings, tokenizer, data.languages)
    family = detect_family(config, tokenizer, prompt=settings.prompt)
    if family.metadata.scheme in {"source_tag", "target_tag"} - {f"{settings.encoder_tag}_tag"}:
        raise UsageError(
            f"model.encoder_tag is {settings.encoder_tag}, and {checkpoint} was trained otherwise. Make them agree."
        )
    return family


def _learnt_tokenizer(recipe: Recipe, data: TrainingData) -> NllbTokenizer:
    """Learns a tokenizer, and keeps it with the data's cache so that a second start need not."""
    versions = [source.version for split in SPLITS for source in data.entries.sources(split)]
    size = recipe.model.vocab_size or NEW_VOCAB_SIZE

    def learn(folder: Path) -> None:
        learn_tokenizer(data.tokenizer_text(), data.languages, size).save_pretrained(folder)

    key = fingerprint(versions, recipe.data.model_dump(exclude={"workers"}), size, _TOKENIZER_VERSION)
    return NllbTokenizer.from_pretrained(cached_folder(key, learn))


def _starts_from_encoder(name: str, settings: Model) -> bool:
    """Tells whether that is an encoder or a model that was made from one, and refuses keys that don't fit."""
    config = load_config(name)
    if not (is_bare_encoder(config) or has_pretrained_encoder(config)):
        if settings.encoder_layers or settings.freeze_encoder not in (None, False):
            raise UsageError(
                "model.encoder_layers and model.freeze_encoder are for an encoder of the BERT or XLM-R kind, and "
                f"{name} is a {config.model_type}. Remove them."
            )
        return False
    if settings.lora:
        raise UsageError(
            "model.lora is not for a pretrained encoder: its decoder is small, and must learn whole. Remove it. "
            "To train part of the encoder, set model.freeze_encoder to the number of layers that stay frozen."
        )
    if has_pretrained_encoder(config) and settings.encoder_layers not in (None, config.encoder.num_hidden_layers):
        raise UsageError(
            f"model.encoder_layers is {settings.encoder_layers}, but the decoder of {name} has "
            f"learnt to read layer {config.encoder.num_hidden_layers}. Remove it."
        )
    return True


def _encoder_family(name: str, recipe: Recipe, data: TrainingData, checkpoint: Path | None) -> Family:
    """Chooses the decoder's tokens from the data, or takes those of the checkpoint."""
    settings = recipe.model
    if checkpoint is None:
        texts = _spelling_text(settings, data)
        if texts and not recipe.data.streaming:
            sample = [text for sentences in texts.values() for text in sentences]
            next(iter(texts.values())).extend(unsampled_characters([*data.pairs, *data.monolingual], sample))
        return inherited(planned_family(settings, texts), name)
    config, planned = _continued_config(checkpoint, settings), planned_config(settings)
    if not has_pretrained_encoder(config) or config.encoder.num_hidden_layers != planned.encoder.num_hidden_layers:
        raise UsageError(f"{checkpoint} was trained on another encoder, or other layers of it. Use its run's settings.")
    config.name_or_path = name
    return inherited(detect_family(config, load_tokenizer(checkpoint, config)), name)


def _spelling_text(settings: Model, data: TrainingData) -> dict[str, list[str]]:
    texts = data.text_by_language(_SPELLING_SENTENCES)
    if absent := settings.new_languages.keys() - texts.keys():
        raise UsageError(f"model.new_languages has '{absent.pop()}', and the training data does not. Correct the code.")
    return texts


def _continued_config(checkpoint: Path, settings: Model) -> PretrainedConfig:
    """Returns a checkpoint's config with the recipe's rates of dropout. Its shape can't change."""
    saved, config = text_config(load_config(checkpoint)), load_config(checkpoint, settings.config)
    for key, value in settings.config.items():
        if "drop" not in key and getattr(saved, key) != value:
            raise UsageError(
                f"model.config.{key} is {value}, but {checkpoint} has {getattr(saved, key)}. Make them agree."
            )
    return config


def _checkpoint_family(name: str, settings: Model) -> Family:
    config = load_config(name, settings.config)
    return detect_family(config, load_tokenizer(name, config), settings.languages, settings.prompt)


def _pretrained(name: str, recipe: Recipe, data: TrainingData, checkpoint: Path | None) -> StartingModel:
    settings = recipe.model
    family = _checkpoint_family(name, settings)
    saved_dtype = torch.bfloat16 if family.config.dtype == torch.bfloat16 else torch.float32
    # Adam's small steps would vanish in half-precision weights.
    model = load_model(name, family.config, torch.float32)
    family = detect_family(model.config, family.tokenizer, settings.languages, settings.prompt)
    family = inherited(family, name, None if settings.prompt else checkpoint)
    before = family.text_tokenizer.vocabulary()
    family = _with_vocabulary(model, family, recipe, data, checkpoint)
    family.template.adapt_generation(model.generation_config)
    new_rows = sorted(row for token, row in family.text_tokenizer.vocabulary().items() if token not in before)
    return StartingModel(model, _with_languages(family, recipe, data), new_rows, saved_dtype)


def _with_vocabulary(
    model: PreTrainedModel | None, family: Family, recipe: Recipe, data: TrainingData, checkpoint: Path | None
) -> Family:
    """Adds the languages and characters that the recipe needs, and then trims the vocabulary if it says so."""
    related = {code: new.like for code, new in recipe.model.new_languages.items()}
    if checkpoint:
        config = load_config(checkpoint)
        saved = ModelMetadata.read(config) or family.metadata
        if recipe.model.trim_vocabulary and not saved.trimmed_to:
            raise UsageError(f"model.trim_vocabulary is set, but {checkpoint} was trained without. Make them agree.")
        family = grow(model, family, related, [], load_tokenizer(checkpoint, config))
        replace(family.metadata, trimmed_to=saved.trimmed_to, added_letters=saved.added_letters).write(family.config)
        return detect_family(family.config, family.tokenizer)

    texts = _spelling_text(recipe.model, data)
    characters = _letters_to_add(family, data, texts).union(
        *(missing_characters(family, texts[code]) for code in related)
    )
    if characters and model is not None:
        listed = textwrap.shorten(" ".join(sorted(characters)), 80, placeholder=" …")
        logger.info(f"The checkpoint's tokenizer can't write these characters, so they are added: {listed}")
    if added := characters.union(*family.metadata.added_letters.values()):
        family = _with_added_letters(family, added, texts)
    if characters or related:
        family = grow(model, family, related, characters)
    return _trimmed(model, family, recipe, data) if recipe.model.trim_vocabulary else family


def _trimmed(model: PreTrainedModel | None, family: Family, recipe: Recipe, data: TrainingData) -> Family:
    """Keeps the tokens of every language that the recipe names, even of those without training text."""
    tested = [pairs.direction for split in SCORED_SPLITS for pairs in data.entries.test_sets(split)]
    named = [*languages_of([*tested, *(recipe.data.zero_shot_directions or ())]), *recipe.data.retain]
    texts = data.text_by_language(_SPELLING_SENTENCES if recipe.data.streaming else _TRIMMING_SENTENCES)
    texts, before = texts | {code: [] for code in named if code not in texts}, _embedded_tokens(family)
    family = trim(model, family, texts)
    if model is not None:
        logger.info(f"Trimmed the vocabulary to {', '.join(texts)}: {_embedded_tokens(family):,} of {before:,} tokens.")
    return family


def _with_languages(family: Family, recipe: Recipe, data: TrainingData) -> Family:
    """Lets the family read the data's sources, and warns of codes that share a tag."""
    family = family.with_sources(source for source, _ in (*data.directions, *(recipe.data.zero_shot_directions or ())))
    first_code: dict[str, str] = {}
    for code in filter(family.languages.can_write, data.languages):
        tag = family.languages.tag(code)
        if (first := first_code.setdefault(tag, code)) != code:
            logger.warning(
                f"'{first}' and '{code}' are both {tag} to this model, so they train as one language. "
                f"To keep varieties apart, give one a tag: model.new_languages: {{{code}: {{like: {first}}}}}."
            )
    return family


_ROWS_SEARCHED, _MOST_EXAMPLES, _MOST_TOKENS, _BATCH_ROWS = 200_000, 128, 128, 16
# Keeps the rows near where they started. It applies to states that are scaled to a norm of 1.
_PENALTY = 1e-4
# Together, the new characters' logits lead that of <unk> by this much. With more, they also displace known tokens.
_LEAD, _WEIGHT_OF_LEAD = 2, 0.1


def fit_new_characters(start: StartingModel, parts: Sequence[Pairs]) -> None:
    """Fits the output rows of the new characters, in place, to the decoder's states where real targets have them.

    They all start near `<unk>`, so the model knows where one belongs but not which. They are too rare for a short run
    to teach that: t5-small wrote "sčur" for "sœur".
    """
    family, backbone = start.family, backbone_of(start.model, family=start.family)
    row_of = _character_rows(start)
    can_fit = len(row_of) > 1 and family.tokenizer.unk_token_id is not None
    examples = _examples_with(set(row_of), parts, family) if can_fit else []
    rows, states, wanted = torch.tensor(list(row_of.values())), [], []
    with evaluating(start.model), torch.no_grad():
        for first in range(0, len(examples), _BATCH_ROWS):
            step = Step(backbone, family, collate(family, examples[first : first + _BATCH_ROWS]))
            positions, characters = (step.labels.unsqueeze(1) == rows).nonzero(as_tuple=True)
            states.append(backbone.head.scaled(step.translation_states[positions]))
            wanted.append(characters)
    if any(map(len, wanted)):
        weight = backbone.head.projection.weight.data
        weight[rows] += _correction(
            weight[rows] - weight[family.tokenizer.unk_token_id], torch.cat(states), torch.cat(wanted)
        )


def guessed_tokens(start: StartingModel) -> list[int]:
    """Lists the tokens that the model writes for any letter that it lacks: the new characters, and `<unk>` beside them.

    In a language without training text, the guess is nearly always wrong: flan-t5-small wrote "Ài" for "Și".
    """
    rows, unknown = list(_character_rows(start).values()), start.family.tokenizer.unk_token_id
    is_only_unknown = unknown not in (None, *id_list(start.model.generation_config.eos_token_id))
    return [*rows, unknown] if rows and is_only_unknown else rows


def _character_rows(start: StartingModel) -> dict[str, int]:
    tokens = start.family.tokenizer.convert_ids_to_tokens(start.new_rows)
    return {token: row for token, row in zip(tokens, start.new_rows, strict=True) if len(token) == 1}


def _examples_with(characters: set[str], parts: Sequence[Pairs], family: Family) -> list[Example]:
    """Samples the pairs whose target has any of the characters, so that a common one is also common in the sample."""
    pairs = [
        pair
        for part in parts
        for pair in part.text_pairs(evenly_spaced(part.rows, min(len(part.rows), _ROWS_SEARCHED // len(parts) + 1)))
        if not characters.isdisjoint(pair.target)
    ]
    sample = pairs[:: len(pairs) // _MOST_EXAMPLES + 1]
    examples = [family.text_tokenizer.encode_pair(pair.source, pair.target, pair.direction) for pair in sample]
    length, most = family.template.framed_length, min(_MOST_TOKENS, family.max_positions)
    return sorted((example for example in examples if length(example) <= most), key=length)


def _correction(rows: Tensor, states: Tensor, wanted: Tensor) -> Tensor:
    """Finds what to add to the rows (K,d) so that each state (N,d) prefers its wanted one, by logistic regression.

    The rows are given less that of `<unk>`, so each logit is a lead over it.
    """
    scale = states.square().sum(1).mean().sqrt()
    correction = torch.zeros_like(rows, requires_grad=True)
    optimizer = torch.optim.LBFGS([correction], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = states @ (rows + correction / scale).T
        total = functional.cross_entropy(logits, wanted) + _PENALTY * correction.square().sum()
        total += _WEIGHT_OF_LEAD * (logits.logsumexp(1) - _LEAD).square().mean()
        total.backward()
        return total

    optimizer.step(loss)
    return correction.detach() / scale
