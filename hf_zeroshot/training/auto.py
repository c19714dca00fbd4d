"""Gathers the facts that `defaults.py` chooses from, for recipes and scripts alike, and applies its choices."""

import os
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from itertools import permutations
from typing import TYPE_CHECKING, Any

import torch
from sacrebleu import corpus_chrf
from torch import nn
from transformers import PreTrainedModel, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_utils import has_length

from hf_zeroshot.common.changes import changed, evaluating
from hf_zeroshot.common.devices import free_bytes, half_precision, on_main_process
from hf_zeroshot.common.directions import Direction, languages_of, pivot_language
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.common.progress import write_line
from hf_zeroshot.decoding.model_engine import ModelEngine
from hf_zeroshot.models.backbones import backbone_of
from hf_zeroshot.models.families import MODEL_TYPES, has_pretrained_encoder, is_bare_encoder
from hf_zeroshot.models.family import Family
from hf_zeroshot.models.freezing import freeze_encoder
from hf_zeroshot.models.loading import load_config
from hf_zeroshot.models.memory import ModelSize
from hf_zeroshot.recipe.schema import Recipe
from hf_zeroshot.synthetic.kinds import BackTranslation, Distillation, Route, kinds_of, marked_directions
from hf_zeroshot.synthetic.teachers import EngineGenerator
from hf_zeroshot.text.checks import OFF_TARGET
from hf_zeroshot.training.batches import DataModule, DataSummary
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

_SECTION, _ROWS = "training.", "per_device_train_batch_size"
_DTYPE, _FROZEN = "model.dtype", "model.freeze_encoder"
# Enough rows of a matrix to tell the size of its weights.
_SAMPLED_ROWS = 64
_SAMPLED_SENTENCES = 2000
# For text that no tokenizer has seen yet.
_CHARACTERS_PER_TOKEN, _TAGS = 3.5, 2
_PROBED_DIRECTIONS, _PROBED_SENTENCES, _MOST_OFF_TARGET = 4, 8, 2
# The chrF by which a direct translation must be nearer to the pivot's of its own sentence than to that of another.
_CLEARLY_NEARER = 20
# The fraction of the last stage that must pass before a checkpoint can be the best.
_TIME_TO_TAKE_EFFECT = 0.25
# Transformers keeps many rates as plain numbers on its layers.
_RATES = ("dropout", "attention_dropout", "activation_dropout", "attn_dropout", "layerdrop")

Facts = tuple[ModelFacts | EncoderFacts | None, DataFacts, MachineFacts]


def recipe_facts(
    recipe: Recipe,
    data: "TrainingData",
    args: ZeroShotTrainingArguments,
    model: PreTrainedModel | None = None,
    family: Family | None = None,
    has_new_rows: bool = False,
    minutes: float | None = None,
) -> Facts:
    """Measures a recipe's model, data and machine.

    Args:
        model: The starting model. None for a new one, or a new decoder, whose shape is still to be chosen.
        family: The model's.
        has_new_rows: Whether tokens were added to it.
        minutes: The time that the user allows.
    """
    text = data.text_by_language(_SAMPLED_SENTENCES)
    tokens = statistics.fmean(len(each) for texts in text.values() for each in texts) / _CHARACTERS_PER_TOKEN + _TAGS
    if recipe.data.streaming:
        summary = DataSummary.of_stream(data.directions, tokens, text)
    elif family:
        summary = DataSummary.of_corpus(data.corpus(family), text)
    else:
        summary = DataSummary.of_pairs(data.pairs, data.monolingual, tokens, text)
    config = load_config(name) if (name := recipe.model.name_or_path) else None
    facts: ModelFacts | EncoderFacts | None = None
    if model and family:
        facts = _model_facts(model, family.cannot_align, config is not None and not is_bare_encoder(config))
        facts = replace(facts, size=replace(facts.size, has_new_rows=has_new_rows))
    elif config:
        facts = EncoderFacts(config.num_hidden_layers)
    metric = "chrf" if data.entries.test_sets("validation") else None
    machine = machine_facts(args.device, args.world_size, minutes, model)
    return *_with_routes(facts, model, family, summary, args, metric), machine


def _with_routes(
    facts: ModelFacts | EncoderFacts | None,
    model: PreTrainedModel | None,
    family: Family | None,
    data: DataSummary,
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
        best_metric=metric,
        characters=len(set().union(*(sentence for sentences in data.text.values() for sentence in sentences))),
    )


def translates_directly(
    model: PreTrainedModel, family: Family, untrained: Mapping[Direction, Route], text: Mapping[str, Sequence[str]]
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
        weight.detach()[:_SAMPLED_ROWS].float()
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


def chosen_arguments(
    args: ZeroShotTrainingArguments, data: DataModule, has_optimizer: bool
) -> ZeroShotTrainingArguments:
    """Returns new arguments with all that a script's `method="auto"` left open chosen, and logs the choices.

    Which weights train is the script's choice, but their precision may be raised, and a pretrained encoder of which
    nothing is frozen is frozen as in a recipe. Every process must call it: the main one chooses for all, since their
    free memory differs.
    """
    model = data.model
    if model.config.model_type not in MODEL_TYPES:
        raise UsageError(f"method='auto' has no rules for a '{model.config.model_type}' model. Leave it out.")
    choices: dict[str, Choice] = {}
    if data.dataset is not None:
        given, summary = _script_settings(args, data, has_optimizer), data.summary()

        def choose() -> dict[str, Choice]:
            facts = _model_facts(model, data.cannot_align, data.is_pretrained)
            facts_of_both = _with_routes(facts, model, data.family_if_any, summary, args, data.best_metric)
            chosen = choose_settings(*facts_of_both, machine_facts(args.device, args.world_size, model=model), given)
            return {key: choice for key, choice in chosen.items() if key.startswith((_SECTION, _DTYPE, _FROZEN))}

        choices = on_main_process(choose)
    if choices and args.process_index == 0:
        write_line(choices_text(choices))
    values = {key.removeprefix(_SECTION): choice.value for key, choice in choices.items()}
    if values.pop(_DTYPE, None):
        model.float()
    if _FROZEN in values:
        freeze_encoder(model, values.pop(_FROZEN))
    # The stock arguments refuse bf16 on a CPU that was not asked for.
    values["use_cpu"] = args.use_cpu or args.device.type == "cpu"
    return replace(args, **values, method=None)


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


class Stages(TrainerCallback):
    """Says when terms join the loss, notes in the model those that have run, and forgets an earlier best checkpoint.

    Without that, a run could end with weights from before its cure, since these score best in the trained directions.
    """

    def __init__(self) -> None:
        self._waiting: dict[int, list[str]] = {}
        self._last_start = 0

    def begin(self, args: ZeroShotTrainingArguments, data: DataModule) -> None:
        """Takes a run's final arguments."""
        self._data, self._waiting, self._begun = data, defaultdict(list), list[str]()
        for name in args.active_terms:
            self._waiting[args.alignment_start_step].append(name.removesuffix("_weight").removesuffix("_relative"))
        for kind in kinds_of(args):
            self._waiting[kind.start_step].append(kind.name)
        self._last_start = max(self._waiting, default=0)
        # An earlier training's terms are forgotten at the first step, even if this one has none.
        self._waiting.setdefault(0, [])

    def on_step_begin(self, args: object, state: TrainerState, control: TrainerControl, **_: object) -> None:
        step, last = state.global_step, self._last_start
        for start in [start for start in self._waiting if start <= step]:
            names = self._waiting.pop(start)
            self._begun += names
            self._data.record_methods([name for name in self._begun if not name.startswith("extra_losses")])
            if step == start > 0 and state.is_world_process_zero:
                write_line(
                    f"Step {step:,} of {state.max_steps:,}: the loss now includes {', '.join(names)}, so it rises. "
                    "ce is still that of the real pairs alone."
                )
        if last and step in (last, last + int(_TIME_TO_TAKE_EFFECT * (state.max_steps - last))):
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Returns each module with the name of a rate above 0. An adapter's own dropout is not among them."""
    return [
        (module, name)
        for path, module in model.named_modules()
        if "lora_dropout" not in path
        for name in (("p",) if isinstance(module, nn.Dropout) else _RATES)
        if isinstance(rate := vars(module).get(name), float) and rate > 0
    ]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    """Sets the model's dropout and LayerDrop to 0 until the block ends, without changing its config."""
    with ExitStack() as restoring:
        for module, name in dropout_rates(model):
            restoring.enter_context(changed(module, **{name: 0.0}))
        yield
