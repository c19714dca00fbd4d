"""Gathers the facts that `defaults.py` chooses from, for recipes and scripts alike, and applies its choices."""

import os
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import permutations
from typing import TYPE_CHECKING, Any

import torch
from sacrebleu import corpus_chrf
from torch import nn
from transformers import PreTrainedModel
from transformers.trainer_utils import has_length

from hf_zeroshot.common.changes import evaluating
from hf_zeroshot.common.devices import free_bytes, half_precision, on_main_process
from hf_zeroshot.common.directions import Direction, languages_of, pivot_language, untrained_directions
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import write_line
from hf_zeroshot.data.batches import row_direction
from hf_zeroshot.data.corpus import Corpus
from hf_zeroshot.data.pairs import Pairs
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.batch import Inputs
from hf_zeroshot.models.families import MODEL_TYPES, has_pretrained_encoder, is_bare_encoder
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.freezing import freeze_encoder
from hf_zeroshot.models.languages import NO_TAG
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.synthetic.kinds import BackTranslation, Distillation, Route, marked_directions
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.text.address import has_address_rule
from hf_zeroshot.text.checks import OFF_TARGET
from hf_zeroshot.training.batches import FROM_A_STREAM, SAMPLED_ROWS, WITHOUT_SOURCES, DataModule, is_text, row_length
from hf_zeroshot.training.defaults import (
    WITHOUT_A_CURE,
    Choice,
    DataFacts,
    EncoderFacts,
    MachineFacts,
    ModelFacts,
    choose_settings,
)
from hf_zeroshot.training_args import ZeroShotTrainingArguments, stock_default

if TYPE_CHECKING:
    from hf_zeroshot.data.training_data import TrainingData
    from hf_zeroshot.runs.starting_model import StartingModel

_SECTION, _ROWS = "training.", "per_device_train_batch_size"
_DTYPE, _FROZEN = "model.dtype", "model.freeze_encoder"
# Enough rows of a matrix to tell the size of its weights.
_MATRIX_ROWS = 64
_SAMPLED_SENTENCES = 2000
# What a stream is taken to hold, since it can't be counted.
_STREAM_EXAMPLES = 10**9
# For text that no tokenizer has seen yet.
_CHARACTERS_PER_TOKEN, _TAGS = 3.5, 2
_PROBED_DIRECTIONS, _PROBED_SENTENCES, _MOST_OFF_TARGET = 4, 8, 2
# The chrF by which a direct translation must be nearer to the pivot's of its own sentence than to that of another.
_CLEARLY_NEARER = 20
# Transformers keeps many rates as plain numbers on its layers.
_RATES = ("dropout", "attention_dropout", "activation_dropout", "attn_dropout", "layerdrop")

Facts = tuple[ModelFacts | EncoderFacts | None, DataFacts, MachineFacts]
Text = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class _Summary:
    """Describes training data of any form."""

    directions: Sequence[Direction]  # less the joined ones; a source that is not known is the empty string
    examples: int
    tokens_per_example: float
    text: Text  # some sentences of each language
    cannot_draw: str | None = None  # why no synthetic batch can be drawn, and the fix
    pairs: Sequence[Pairs] = ()
    monolingual: Sequence[Pairs] = ()


def _text_summary(data: "Corpus | TrainingData", text: Text, tokens: float = 0.0) -> _Summary:
    """Describes text that has been read whole. `tokens` stands in for the length of rows that are not tokenised."""
    directions = list(dict.fromkeys(part.direction for part in data.pairs if len(part.rows) and not part.joined))
    examples = sum(len(part.rows) for part in data.pairs)
    if isinstance(data, Corpus):
        tokens = sum(int(lengths.sum()) for lengths in data.lengths) / examples
    return _Summary(directions, examples, tokens, text, pairs=data.pairs, monolingual=data.monolingual)


def recipe_facts(
    recipe: Recipe,
    data: "TrainingData",
    start: "StartingModel | None",
    args: ZeroShotTrainingArguments,
    minutes: float | None,
) -> Facts:
    """Measures a recipe's model, data and machine. `start` is None for a model or decoder that is not made yet."""
    model, family = (start.model, start.family) if start else (None, None)
    text = data.text_by_language(_SAMPLED_SENTENCES)
    tokens = statistics.fmean(len(each) for texts in text.values() for each in texts) / _CHARACTERS_PER_TOKEN + _TAGS
    if recipe.data.streaming:
        summary = _Summary(data.directions, _STREAM_EXAMPLES, tokens, text, FROM_A_STREAM)
    else:
        summary = _text_summary(data.corpus(family) if family else data, text, tokens)
    config = load_config(name) if (name := recipe.model.name_or_path) else None
    facts: ModelFacts | EncoderFacts | None = None
    if start:
        facts = _model_facts(start.model, start.family.cannot_align, config is not None and not is_bare_encoder(config))
        facts = replace(facts, size=replace(facts.size, has_new_rows=bool(start.new_rows)))
    elif config:
        facts = EncoderFacts(config.num_hidden_layers)
    metric = "chrf" if data.entries.test_sets("validation") else None
    machine = machine_facts(args.device, args.world_size, minutes, model)
    return *_with_routes(facts, model, family, summary, args, metric), machine


def _with_routes(
    facts: ModelFacts | EncoderFacts | None,
    model: PreTrainedModel | None,
    family: Family | None,
    data: _Summary,
    args: ZeroShotTrainingArguments,
    metric: str | None,
) -> tuple[ModelFacts | EncoderFacts | None, DataFacts]:
    """Finds what the data lets this model be taught, and asks a checkpoint whether it needs that."""
    trained, chosen = data.directions, args.zero_shot_directions
    if not all(source for source, _ in trained) and chosen is None:
        chosen = list(map(list, permutations(dict.fromkeys(target for _, target in trained), 2)))
    monolingual = [part.direction[0] for part in data.monolingual]
    unpaired = set(monolingual) - set(languages_of(trained))
    is_checkpoint = isinstance(facts, ModelFacts) and facts.is_pretrained

    def routes(kind: BackTranslation | Distillation) -> list[Route]:
        found = kind.routes_for(trained, monolingual, family)
        # A new model can generate only where it has pairs.
        return [each for each in found if is_checkpoint or each.real in unpaired or set(each.hops) <= set(trained)]

    distilled, reversed_ = routes(Distillation(1, directions=chosen)), routes(BackTranslation(1, directions=chosen))
    from_pairs = [route for route in reversed_ if route.pivot != route.real]
    untrained = {(route.real, route.languages[-1]): route for route in distilled}
    untrained = {(route.languages[-1], route.real): route for route in from_pairs} | untrained
    if args.method and chosen and not (untrained or reversed_) and any(tuple(each) not in trained for each in chosen):
        raise UsageError(
            "method: auto can't teach zero_shot_directions: none has a language that the data pairs with a third one "
            f"that the model can translate from. Add such pairs. {WITHOUT_A_CURE}"
        )
    pivot = pivot_language(trained)
    possible = {
        "distillation": distilled,
        "back_translation": from_pairs,
        "autoencoding": monolingual or any(target != pivot for _, target in trained),
        "formality": args.method and marked_directions(data.pairs, margin=2),
    }
    may_ask = is_checkpoint and args.method and untrained
    if may_ask and isinstance(facts, ModelFacts) and not (facts.cannot_align or facts.encoder_layers):
        assert model and family
        facts = replace(facts, translates_directly=translates_directly(model, family, untrained, data.text))
    return facts, DataFacts(
        examples=data.examples,
        tokens_per_example=data.tokens_per_example,
        trained_directions=len(trained),
        untrained_directions=len(untrained),
        kinds=[kind for kind, is_possible in possible.items() if is_possible],
        cannot_draw=data.cannot_draw,
        monolingual_directions=len(reversed_) - len(from_pairs),
        has_monolingual_target=bool(unpaired),
        wants_zero_shot=args.zero_shot_directions != [],
        best_metric=metric,
        characters=len(set().union(*(sentence for sentences in data.text.values() for sentence in sentences))),
    )


def translates_directly(
    model: PreTrainedModel, family: Family, untrained: Mapping[Direction, Route], text: Text
) -> bool:
    """Asks a checkpoint for a few sentences in some untrained directions, and tells whether it translates them all.

    There are no references. So the output must be in the right language, and must resemble what the pivot gives.
    """
    generator = EngineGenerator(ModelEngine(model, family), beams=1)
    # One direction into each language, from as many different ones as there are.
    probed: dict[str, str] = {}
    for source, target in untrained:
        if source in text and (target not in probed or source not in probed.values()):
            probed[target] = source
    with evaluating(model), torch.random.fork_rng(devices=[]):
        for target, source in list(probed.items())[:_PROBED_DIRECTIONS]:
            sentences = sorted(text[source], key=len)[len(text[source]) // 2 :][:_PROBED_SENTENCES]
            pivot = untrained[source, target].pivot
            if not (pivot and family.languages.can_read(source) and family.languages.can_write(pivot)):
                return False
            direct = generator.generate(sentences, (source, target), None)
            if sum(bool(each.faults & {*OFF_TARGET, "empty", "loop"}) for each in direct) > _MOST_OFF_TARGET:
                return False
            for hop in ((source, pivot), (pivot, target)):
                sentences = [each.text for each in generator.generate(sentences, hop, None)]
            outputs = [each.text for each in direct]
            own, others = (corpus_chrf(outputs, [texts]).score for texts in (sentences, sentences[1:] + sentences[:1]))
            if own - others < _CLEARLY_NEARER:
                return False
    return bool(probed)


def _model_facts(model: PreTrainedModel, cannot_align: str | None, is_pretrained: bool) -> ModelFacts:
    embeddings = set(backbone_of(model).embeddings())
    matrices = [
        weight.detach()[:_MATRIX_ROWS].float()
        for name, weight in model.named_parameters()
        if weight.ndim == 2 and weight not in embeddings and "lora_" not in name
    ]
    return ModelFacts(
        size=ModelSize.of(model.config),
        is_pretrained=is_pretrained,
        typical_weight=statistics.median(float(matrix.square().mean().sqrt()) for matrix in matrices),
        has_dropout=bool(dropout_rates(model)),
        cannot_align=cannot_align,
        is_half_precision=any(weight.requires_grad and weight.itemsize < 4 for weight in model.parameters()),
        encoder_layers=model.config.encoder.num_hidden_layers if has_pretrained_encoder(model.config) else 0,
    )


def machine_facts(
    device: torch.device, processes: int = 1, minutes: float | None = None, model: PreTrainedModel | None = None
) -> MachineFacts:
    """Measures a device. The memory that `model` holds there already counts as free."""
    held = sum(weight.nbytes for weight in model.parameters() if weight.device.type == device.type) if model else 0
    # A model that is made here bears float16, as M2M100 does.
    half = half_precision(device, model.config.model_type if model else "m2m_100")
    name = {torch.bfloat16: "bf16", torch.float16: "fp16", None: None}[half]
    return MachineFacts(device.type, free_bytes(device) + held, name, processes, minutes)


def choices_text(choices: Mapping[str, Choice]) -> str:
    """Lists choices for the log, one a line, each with its reason."""
    lines = [f"  {key.removeprefix(_SECTION)}: {_plain(each.value)} ({each.reason})" for key, each in choices.items()]
    return "\n".join(["method: auto chose these settings. Give any of them yourself to overrule it.", *lines])


def _plain(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {each}" for key, each in value.items())
    return str(getattr(value, "value", value))


def script_choices(args: ZeroShotTrainingArguments, data: DataModule, has_optimizer: bool) -> dict[str, Any]:
    """Chooses and logs all that a script's `method="auto"` left open, and returns the values by recipe key.

    Every process must call it: the main one chooses for all, since their free memory differs.
    """
    model, family = data.model, data.family_if_any
    if model.config.model_type not in MODEL_TYPES:
        raise UsageError(f"method='auto' has no rules for a '{model.config.model_type}' model. Leave it out.")
    if data.dataset is None:
        return {}
    given, summary = _script_settings(args, data, has_optimizer), _script_summary(args, data)

    def choose() -> dict[str, Any]:
        facts = _model_facts(model, data.cannot_align if family else "it has no language tags", data.is_pretrained)
        facts_of_both = _with_routes(facts, model, family, summary, args, _script_metric(args, data.scored))
        chosen = choose_settings(*facts_of_both, machine_facts(args.device, args.world_size, model=model), given)
        chosen = {key: choice for key, choice in chosen.items() if key.startswith((_SECTION, _DTYPE, _FROZEN))}
        write_line(choices_text(chosen))
        return {key: choice.value for key, choice in chosen.items()}

    return on_main_process(choose)


def chosen_arguments(args: ZeroShotTrainingArguments, chosen: Mapping[str, Any]) -> ZeroShotTrainingArguments:
    """Returns new arguments that hold the chosen values."""
    values = {key.removeprefix(_SECTION): value for key, value in chosen.items() if key.startswith(_SECTION)}
    # The stock arguments refuse bf16 on a CPU that was not asked for.
    values["use_cpu"] = args.use_cpu or args.device.type == "cpu"
    return replace(args, **values, method=None)


def adapt_model(model: PreTrainedModel, chosen: Mapping[str, Any]) -> None:
    """Raises a model's precision and freezes its pretrained encoder, as chosen. The rest is the script's to freeze."""
    if _DTYPE in chosen:
        model.float()
    if _FROZEN in chosen:
        freeze_encoder(model, chosen[_FROZEN])


def _script_metric(args: ZeroShotTrainingArguments, scored: object) -> str | None:
    """Names what evaluation logs that can choose among checkpoints."""
    if scored is None:
        return None
    name, rows = next(iter(scored.items())) if isinstance(scored, dict) else ("", scored)
    return f"{name}_{'chrf' if args.predict_with_generate and is_text(rows) else 'loss'}".removeprefix("_")


def _script_summary(args: ZeroShotTrainingArguments, data: DataModule) -> _Summary:
    """Describes a script's dataset, by a sample of its rows unless synthetic batches could be drawn from it."""
    if data.is_whole_text:
        return _text_summary(data.corpus, data.sampled_text())
    rows, text = data.sampled_rows(), defaultdict(list)
    tokens, directions = statistics.fmean(list(map(row_length, rows)) or [1]), _directions_of(rows, args, data)
    for row, (source, target) in zip(rows, directions, strict=False):
        example = data.family.template.read_example(row["input_ids"], row["labels"], source or target, target)
        text[source].append(data.family.text_tokenizer.detokenize(example.x.as_source))
        text[target].append(data.family.text_tokenizer.detokenize(example.y.as_target))
    trained = list(dict.fromkeys(directions))
    if not has_length(data.dataset):
        # A stream may have one corpus after another.
        feature = (getattr(data.dataset, "features", None) or {}).get("translation", ())
        declared, met = getattr(feature, "languages", feature) or (), len(languages_of(trained))
        if 0 < met < len(declared) and args.zero_shot_directions != [] and not untrained_directions(trained):
            raise UsageError(
                f"The stream is of {', '.join(declared)}, but its first {SAMPLED_ROWS:,} rows have only {met} of them. "
                f"So method='auto' can't tell which directions it lacks. Use interleave_datasets. {WITHOUT_A_CURE}"
            )
        return _Summary(trained, _STREAM_EXAMPLES, tokens, text, FROM_A_STREAM)
    has_sources = all(source for source, _ in trained)
    # Decoding every row takes long, and is of no use where no synthetic batch could follow.
    may_draw = len(languages_of(trained)) > 2 or any(has_address_rule(target) for _, target in trained)
    if has_sources and may_draw and not data.cannot_align:
        return _text_summary(data.corpus, data.sampled_text())
    return _Summary(trained, len(data.dataset), tokens, text, None if has_sources else WITHOUT_SOURCES)


def _directions_of(rows: Sequence[Inputs], args: ZeroShotTrainingArguments, data: DataModule) -> list[Direction]:
    """Reads each row's languages, and gives none where the model could not be asked for another direction."""
    family, wants_cure = data.family_if_any, args.zero_shot_directions != []
    if wants_cure and data.tokenizer is None:
        raise UsageError(f"method='auto' reads the rows' languages. Pass processing_class=tokenizer. {WITHOUT_A_CURE}")
    if family is None or family.kind.new_tag == NO_TAG:
        return []
    directions = [row_direction(family, row) for row in rows]
    if directions and all(target for _, target in directions):
        if family.config.is_encoder_decoder or (wants_cure and len(languages_of(directions)) > 2):
            return directions
        # Sentences can't be read back from under the script's own prompt, and here no cure needs them.
        has_our_prompt = all(family.template.read_direction(row["input_ids"], row["labels"])[1] for row in rows)
        return directions if has_our_prompt else []
    if wants_cure:
        raise UsageError(
            "method='auto' can't tell which directions the data lacks, since the rows have no input_ids with language "
            f"tags. Add src_lang and tgt_lang columns, or give text in a `translation` column. {WITHOUT_A_CURE}"
        )
    return []


def _script_settings(args: ZeroShotTrainingArguments, data: DataModule, has_optimizer: bool) -> dict[str, Any]:
    """Returns all that a script has decided, in its arguments or otherwise, by recipe key."""
    values = {_SECTION + setting.name: getattr(args, setting.name) for setting in fields(args) if setting.init}
    given = {key: value for key, value in values.items() if value is not None}
    given["model.lora"] = hasattr(data.model, "peft_config")
    given["model.freeze_embeddings"] = not data.model.get_input_embeddings().weight.requires_grad
    if not (has_pretrained_encoder(data.model.config) and all(w.requires_grad for w in data.model.parameters())):
        given[_FROZEN] = data.has_frozen_encoder
    if has_optimizer:
        given["training.optim"] = None
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        given = {"training.bf16": None, "training.fp16": None} | given
    if not has_length(data.dataset):
        if (args.max_steps or -1) < 1:
            raise UsageError("A stream has no epochs, so method='auto' can't choose its length. Set max_steps.")
        # Batches by tokens need the whole dataset.
        given.setdefault(_SECTION + _ROWS, stock_default(_ROWS))
    return given


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns each module with the name of a rate above 0. An adapter's own dropout is not among them."""
    return [
        (module, name)
        for path, module in model.named_modules()
        if "lora_dropout" not in path
        for name in (("p",) if isinstance(module, nn.Dropout) else _RATES)
        if isinstance(rate := vars(module).get(name), float) and rate > 0
    ]
