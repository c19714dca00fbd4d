"""The model that a recipe's training starts from: new, pretrained, or another run's checkpoint."""

import atexit
import logging
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.utils import broadcast_object_list
from transformers import AutoModelForSeq2SeqLM, NllbTokenizer, PreTrainedModel

from hf_zeroshot.data.cache import cached_folder, fingerprint
from hf_zeroshot.data.training_data import TrainingData
from hf_zeroshot.models.creation import learn_tokenizer, new_config
from hf_zeroshot.models.detection import detect_family
from hf_zeroshot.models.editing.growing import add_languages
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.loading import load_config, load_model, load_tokenizer
from hf_zeroshot.recipe import Recipe
from hf_zeroshot.runtime.errors import UsageError
from hf_zeroshot.runtime.processes import is_main_process

logger = logging.getLogger(__name__)

_NEW_LANGUAGE_SENTENCES = 200_000


@dataclass
class StartingModel:
    model: PreTrainedModel
    family: Family
    new_rows: list[int]


def starting_model(recipe: Recipe, data: TrainingData, checkpoint: Path | None) -> StartingModel:
    """The weights of a checkpoint are left to the trainer where the model began as a pretrained one."""
    settings = recipe.model
    if settings.name_or_path is not None:
        start = _pretrained(recipe, data, settings.name_or_path)
        _meet_languages(start.family, recipe, data)
        return start
    if checkpoint is None:
        tokenizer = _shared_tokenizer(recipe, data)
        model = AutoModelForSeq2SeqLM.from_config(new_config(settings, tokenizer, data.languages))
    else:
        saved, config = load_config(checkpoint), load_config(checkpoint, settings.config)
        for key, value in settings.config.items():
            if "drop" not in key and getattr(saved, key) != value:
                raise UsageError(
                    f"model.config.{key} is {value}, but {checkpoint} has {getattr(saved, key)}. Make them agree."
                )
        tokenizer, model = load_tokenizer(checkpoint, config), load_model(checkpoint, config, torch.float32)
    family = detect_family(model.config, tokenizer, prompt=settings.prompt)
    if family.kind.encoder_tag not in (None, settings.encoder_tag):
        raise UsageError(
            f"model.encoder_tag is {settings.encoder_tag}, and {checkpoint} was trained otherwise. Make them agree."
        )
    _meet_languages(family, recipe, data)
    return StartingModel(model, family, [])


def _meet_languages(family: Family, recipe: Recipe, data: TrainingData) -> None:
    family.learn_sources(source for source, _ in (*data.directions, *(recipe.data.zero_shot_directions or ())))
    first_code: dict[str, str] = {}
    for code in filter(family.languages.can_write, data.languages):
        if (first := first_code.setdefault(family.languages.tag(code), code)) != code:
            logger.warning(
                f"'{first}' and '{code}' are both {family.languages.tag(code)} to this model, so they train as one language. "
                f"To keep varieties apart, give one a tag: model.new_languages: {{{code}: {{like: {first}}}}}."
            )


def _shared_tokenizer(recipe: Recipe, data: TrainingData) -> NllbTokenizer:
    box = [_cached_tokenizer(recipe, data) if is_main_process() else None]
    return (broadcast_object_list(box) if PartialState._shared_state else box)[0]


def _cached_tokenizer(recipe: Recipe, data: TrainingData) -> NllbTokenizer:
    """Kept with the data's cache, so that a second start skips sampling the text and learning from it."""
    settings = recipe.data
    versions = [
        source.version
        for split in ("train", "validation", "test", "monolingual")
        for source in data.entries.sources(split)
    ]

    def learn(folder: Path) -> None:
        learn_tokenizer(data.tokenizer_text(), data.languages, recipe.model.vocab_size).save_pretrained(folder)

    key = fingerprint(versions, settings.model_dump(exclude={"workers"}), recipe.model.vocab_size)
    return NllbTokenizer.from_pretrained(cached_folder(key, learn))


def _pretrained(recipe: Recipe, data: TrainingData, name: str) -> StartingModel:
    settings = recipe.model
    config = load_config(name, settings.config)
    tokenizer = load_tokenizer(name, config)
    # Refuses an unknown family or tag before the weights are fetched.
    detect_family(config, tokenizer, settings.languages, settings.prompt)
    # Adam's small steps would vanish in half-precision weights.
    model = load_model(name, config, torch.float32)
    family = detect_family(model.config, tokenizer, settings.languages, settings.prompt)
    family.metadata.directions, family.metadata.joined = [], []
    family.metadata.base_model = None if Path(name).exists() else name
    family.metadata.write(model.config)
    family.template.adapt_generation(model.generation_config)
    if not settings.new_languages:
        return StartingModel(model, family, [])
    texts = data.text_by_language(_NEW_LANGUAGE_SENTENCES)
    if absent := settings.new_languages.keys() - texts.keys():
        raise UsageError(f"model.new_languages has '{absent.pop()}', and the training data does not. Correct the code.")
    scratch = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    related = {code: new.like for code, new in settings.new_languages.items()}
    return StartingModel(
        model, *add_languages(model, family, related, [t for code in related for t in texts[code]], Path(scratch))
    )


def starting_family(recipe: Recipe, data: TrainingData) -> Family:
    """That of `starting_model`, without the weights where it does not depend on them."""
    settings = recipe.model
    if settings.new_languages:
        return starting_model(recipe, data, None).family
    if name := settings.name_or_path or recipe.training.get("continue_from"):
        config = load_config(name, settings.config)
        family = detect_family(config, load_tokenizer(name, config), settings.languages, settings.prompt)
        _meet_languages(family, recipe, data)
        return family
    tokenizer = _shared_tokenizer(recipe, data)
    return detect_family(new_config(settings, tokenizer, data.languages), tokenizer, prompt=settings.prompt)
