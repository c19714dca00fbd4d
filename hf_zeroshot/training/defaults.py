"""Chooses a run's settings from facts about the model, the data and the machine, with a reason for each."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.models.memory import GIGABYTE, ModelSize
from hf_zeroshot.training_args import ALIGNMENT_WEIGHTS

# Padded tokens in a step. A CPU takes few steps in all, so it gains more from small ones.
_CPU_STEP_TOKENS, _ACCELERATOR_STEP_TOKENS = 700, 4000
_FEWEST_BATCH_TOKENS = 300
_USABLE_MEMORY = 0.85
# Adam moves each weight by about the learning rate. This gives t5-small the rate that was best on validation data.
_RATE_FOR_UNIT_WEIGHTS = 1.5
_LOWEST_RATE, _HIGHEST_RATE = 5e-6, 1e-3
_LORA_RATE_FACTOR = 4
# A smaller network spends its time outside the matrix products.
_SMALLEST_FOR_HALF_PRECISION = 256
_FEWEST_STEPS, _USUAL_MINUTES = 10, 60
# The fraction of a run before synthetic pairs start, in which their teacher learns from the real ones.
_CHECKPOINT_WAIT, _NEW_LANGUAGE_WAIT, _NEW_MODEL_WAIT = 0.25, 0.4, 0.7
# The same before autoencoding, which would teach a new decoder to copy, and before the paper's losses.
_AUTOENCODING_WAIT, _ALIGNMENT_WAIT = 0.35, 0.6
_DECODER_DECAY = 0.6  # the fraction of the run in which a new decoder's rate falls
# An encoder's last layers are fitted to its own task, and translate worse than those below.
_KEPT_ENCODER_LAYERS = 2 / 3
_SAMPLED_TOKENS = 2000
_UNFROZEN_LAYERS, _FEWEST_EXAMPLES_TO_UNFREEZE = 2, 1_000_000
FEWEST_EPOCHS_TO_OVERFIT, _VALIDATIONS = 3, 10
_ROWS, _SCHEDULE_OPTIONS = "training.per_device_train_batch_size", "training.lr_scheduler_kwargs"
_RECOMPUTES = "training.activation_checkpointing"
_RATIOS = ("training.distillation_ratio", "training.back_translation_ratio")
_SOFT_TARGETS = ("training.distillation_teacher_share", "training.back_translation_teacher_share")
_WEIGHTS = tuple(f"training.{name}" for name in ALIGNMENT_WEIGHTS)
WITHOUT_A_CURE = "To train only the data's own directions, set zero_shot_directions to []."


@dataclass(frozen=True)
class ModelFacts:
    """Describes a model that exists already."""

    size: ModelSize
    is_pretrained: bool  # over a pretrained encoder, whether the decoder is
    typical_weight: float  # the median root mean square of the layers' matrices
    has_dropout: bool
    cannot_align: str | None = None  # why it can train on nothing but cross-entropy
    is_half_precision: bool = False  # whether the weights that train are
    translates_directly: bool = False  # in the directions that the data lacks
    encoder_layers: int = 0  # of a pretrained encoder under a decoder that was made here


@dataclass(frozen=True)
class EncoderFacts:
    """Describes a pretrained encoder whose decoder is still to be chosen."""

    layers: int


@dataclass(frozen=True)
class DataFacts:
    """Describes the training data. Estimates are good enough."""

    examples: int  # a pair counts once for each direction
    tokens_per_example: float  # as `max_tokens_per_batch` counts them
    trained_directions: int  # without those that `join_on` adds
    untrained_directions: int  # that can be taught from pairs
    kinds: Collection[str] = ("distillation", "back_translation", "autoencoding")  # that its languages allow
    cannot_draw: str | None = None  # why no synthetic batch can be drawn from it, and the fix
    monolingual_directions: int = 0  # that monolingual text can be back-translated for
    has_monolingual_target: bool = False  # a language that has nothing but such text
    wants_zero_shot: bool = True  # false for `zero_shot_directions: []`
    best_metric: str | None = None  # what validation logs that can choose a checkpoint
    characters: int = 0  # distinct ones, which only a new tokenizer needs


@dataclass(frozen=True)
class MachineFacts:
    """Describes where the run trains."""

    device: str  # torch's name for its type
    free_bytes: int  # before the model is loaded
    half_precision: str | None  # bf16 or fp16, if one is fast here and safe for the model
    processes: int = 1
    minutes: float | None = None  # the time that the user allows


@dataclass(frozen=True)
class Choice:
    """Holds the value chosen for one setting."""

    value: Any
    reason: str
    is_detail: bool = False  # users seldom change it, so `init` leaves it to `method: auto`


@dataclass(frozen=True)
class _Shape:
    fewest_examples: int
    fewest_cpu_minutes: float
    hidden_size: int
    layers: int
    vocabulary: int
    step_tokens: int
    learning_rate: float


_SHAPES = (
    _Shape(2_000_000, 10_000, 512, 6, 32000, 8000, 1e-3),
    _Shape(300_000, 600, 256, 3, 16000, 4000, 2e-3),
    _Shape(0, 0, 128, 2, 4000, 1500, 4e-3),
)
_DECODER_SHAPES = (
    _Shape(2_000_000, 10_000, 512, 6, 32000, 8000, 1e-3),
    _Shape(300_000, 600, 384, 3, 24000, 4000, 2e-3),
    _Shape(0, 120, 256, 2, 16000, 1500, 3e-3),
    _Shape(0, 0, 192, 2, 16000, 1200, 3e-3),
)


def choose_settings(
    model: ModelFacts | EncoderFacts | None, data: DataFacts, machine: MachineFacts, given: Mapping[str, Any]
) -> dict[str, Choice]:
    """Chooses the settings that the user left open. It reads nothing but its arguments.

    With `training.method: auto` it chooses all that matter. Without, it gives only those that follow from others:
    when synthetic pairs start, how often they are renewed, and their EMA teacher.

    Args:
        model: None for a new model whose shape is still to be chosen.
        data: The training pairs.
        machine: The device that trains.
        given: The user's values by recipe key, such as `{"training.max_steps": 500}`. None of these keys is chosen,
            and the other choices adapt to them. `"model.lora": None` forbids LoRA.

    Returns:
        A choice for each recipe key.

    Raises:
        UsageError: If the data leaves directions untrained, and nothing that is known to teach them is possible.
    """
    chooser = _Chooser(model, data, machine, given)
    if given.get("training.method") == "auto":
        chooser.choose_all()
    settings = {**given, **{key: choice.value for key, choice in chooser.choices.items()}}
    return chooser.choices | choose_dependent(settings, chooser.steps, chooser.checkpoint is not None)


def choose_dependent(settings: Mapping[str, Any], steps: int, is_pretrained: bool) -> dict[str, Choice]:
    """Chooses when synthetic pairs start, how often they are renewed and their teacher, unless `settings` says."""

    def is_on(*keys: str) -> bool:
        return any(map(settings.get, keys))

    if start := settings.get("training.alignment_start_step"):
        when = "with the alignment terms"
    elif not is_on(*_RATIOS) or is_on("training.teacher", "training.continue_from"):
        start, when = 0, "nothing has to be learnt first"
    else:
        wait = _NEW_LANGUAGE_WAIT if is_on("model.new_languages") else _CHECKPOINT_WAIT
        start = min(steps - 1, round(steps * (wait if is_pretrained else _NEW_MODEL_WAIT)))
        when = "the teacher first learns from the real pairs"
    if is_on(*_RATIOS) and (is_on(*_SOFT_TARGETS) or not is_on("training.teacher")):
        span, why = max(1, min(steps // 8, 300)), "an average of the weights is a steadier teacher"
    else:
        span, why = 0, "the model teaches no pairs itself"
    choices = {
        "training.synthetic_start_step": (start, when),
        "training.synthetic_refresh_steps": (max(1, min(steps // 8, 100)), "steps between rounds of generating pairs"),
        "training.teacher_average_steps": (span, why),
    }
    return {key: Choice(*choice, is_detail=True) for key, choice in choices.items() if key not in settings}


# For each setting that names a step: the fraction of the run before it, and the reason.
_Stages = dict[str, tuple[float, str]]


class _Chooser:
    """Applies the rules in order, so that each sees the user's values and the earlier choices."""

    def __init__(
        self, model: ModelFacts | EncoderFacts | None, data: DataFacts, machine: MachineFacts, given: Mapping[str, Any]
    ) -> None:
        self._data, self._machine, self._given = data, machine, given
        self._model = model if isinstance(model, ModelFacts) else None
        self.checkpoint = self._model if self._model and self._model.is_pretrained else None
        self._encoder_layers = model.layers if isinstance(model, EncoderFacts) else model.encoder_layers if model else 0
        self.choices: dict[str, Choice] = {}

    def _choose(self, key: str, value: object, reason: str, is_detail: bool = False) -> None:
        if key not in self._given:
            self.choices[key] = Choice(value, reason, is_detail)

    def _value(self, key: str, default: Any = None) -> Any:
        value = self.choices[key].value if key in self.choices else self._given.get(key)
        return default if value is None else value

    def _is_on(self, *keys: str) -> bool:
        return any(map(self._value, keys))

    @property
    def _steps_per_epoch(self) -> int:
        tokens = self._value("training.max_tokens_per_batch")
        rows = tokens / self._data.tokens_per_example if tokens else self._value(_ROWS, 8)
        rows = max(1, rows) * self._value("training.gradient_accumulation_steps", 1) * self._machine.processes
        return max(1, math.ceil(self._data.examples / rows))

    @property
    def steps(self) -> int:
        if (steps := self._value("training.max_steps", -1)) > 0:
            return steps
        return math.ceil(self._value("training.num_train_epochs", 3) * self._steps_per_epoch)

    def choose_all(self) -> None:
        stages = self._choose_cure()
        if not (self._data.untrained_directions or self._data.has_monolingual_target):
            self._choose("training.distillation_ratio", 0.0, "the data leaves no direction to teach", is_detail=True)
        if self.checkpoint and not self._encoder_layers:
            self._choose_fine_tuning(self.checkpoint)
        else:
            self._choose_new_layers()
        if self.checkpoint:
            self._choose("evaluation.baseline", True, "scores the checkpoint first, to show before and after")
        for key, (fraction, reason) in stages.items():
            is_continued = self._is_on("training.continue_from")
            self._choose(key, 0 if is_continued else int(fraction * self.steps), reason, is_detail=True)
        self._choose_schedule()
        self._choose_saving()

    def _choose_cure(self) -> _Stages:
        """Chooses what teaches the untrained directions, and returns when it starts, since the length comes later."""
        data, model = self._data, self._model
        if model and model.cannot_align:
            if data.untrained_directions:
                raise UsageError(
                    f"method: auto can't teach this model the directions that the data lacks: {model.cannot_align}. "
                    f"Use another model. {WITHOUT_A_CURE}"
                )
            return {}
        if data.cannot_draw:
            return self._choose_cure_without_pairs()
        if "formality" in data.kinds:
            ratio = 0.25 if self.checkpoint else 0.125
            self._choose("training.formality_ratio", ratio, "teaches formal and informal address, for --formality")
        if self._encoder_layers:
            return self._choose_cure_over_encoder()
        if model and model.translates_directly and not self._is_on("training.teacher", *_RATIOS):
            reason = "the checkpoint translates the untrained directions already, and this keeps it doing so"
            self._choose("training.denoising_ratio", 0.25, reason)
        elif data.untrained_directions:
            self._choose_synthetic_pairs()
        self._choose_monolingual()
        if data.has_monolingual_target and (not self.checkpoint or self._is_on("model.new_languages")):
            self._choose("training.denoising_ratio", 0.25, "teaches the model to read a language that has no pairs")
        return {}

    def _choose_synthetic_pairs(self) -> None:
        data = self._data
        untrained = data.untrained_directions / max(1, data.trained_directions)
        ratio = round(min(0.75, 1.5 * untrained), 2) if self.checkpoint else 1.0
        if "distillation" in data.kinds:
            self._choose("training.distillation_ratio", ratio, "untrained directions learn from the pivot's output")
        if "back_translation" in data.kinds:
            self._choose("training.back_translation_ratio", ratio, "untrained directions learn to write real text")
        # Soft targets come from the model itself, and would outweigh what an external teacher writes.
        if self._is_on(*_RATIOS) and not self._is_on("training.teacher"):
            for key in _SOFT_TARGETS:
                self._choose(key, 0.7, "the teacher's probabilities teach more than one word does", is_detail=True)
        if self._is_on(*_RATIOS) and not self.checkpoint:
            self._choose("training.synthetic_reuse", 2.0, "halves the time spent generating pairs", is_detail=True)

    def _choose_monolingual(self) -> None:
        if self._data.monolingual_directions and not self._is_on("training.back_translation_ratio"):
            self._choose(
                "training.back_translation_ratio", 0.5, "the model translates monolingual text, to learn the reverse"
            )
            self._choose("training.back_translation_from", "monolingual", "the pairs need none")

    def _choose_cure_over_encoder(self) -> _Stages:
        data, stages = self._data, self._choose_unfreezing()
        # Even two languages leave directions untrained: those from the others that the encoder reads.
        if "autoencoding" in data.kinds and (data.monolingual_directions or data.wants_zero_shot):
            reason = "the decoder learns to write from the states of other languages than the pivot"
            self._choose("training.autoencoding_ratio", 0.5, reason)
        if data.has_monolingual_target:
            self._choose_monolingual()
        for kind in ("distillation", "back_translation"):
            if kind in data.kinds and not self._is_on(f"training.{kind}_ratio"):
                ratio = 1.0 if self._is_on("training.teacher") else 0.1
                self._choose(f"training.{kind}_ratio", ratio, "a few direct pairs carry the form of address across")
        self._choose("training.synthetic_reuse", 2.0, "halves the time spent generating pairs", is_detail=True)
        self._choose("training.teacher_average_steps", 0, "the decoder itself generates them", is_detail=True)
        wait = 0.0 if self.checkpoint else _AUTOENCODING_WAIT
        return stages | {"training.synthetic_start_step": (wait, "once the decoder can translate")}

    def _choose_unfreezing(self) -> _Stages:
        """Chooses how much of a pretrained encoder is kept, and whether its top layers learn in a second stage."""
        layers = self._encoder_layers
        if self._model is None:
            self._choose(
                "model.encoder_layers", math.ceil(_KEPT_ENCODER_LAYERS * layers), "the last ones translate worse"
            )
            layers = self._value("model.encoder_layers")
        if self._machine.device == "cuda" or self._data.examples >= _FEWEST_EXAMPLES_TO_UNFREEZE:
            frozen = max(1, layers - _UNFROZEN_LAYERS)
            self._choose("model.freeze_encoder", frozen, "the layers above these learn in a second stage")
        else:
            self._choose("model.freeze_encoder", True, "so the encoder reads each sentence only once")
        if self._value("model.freeze_encoder") is True:
            return {}
        wait = 0.0 if self.checkpoint else _ALIGNMENT_WAIT
        return {"training.alignment_start_step": (wait, "the encoder learns once the decoder can translate")}

    def _choose_cure_without_pairs(self) -> _Stages:
        stages = self._choose_unfreezing() if self._encoder_layers else {}
        if not self._data.untrained_directions or self._is_on(*_WEIGHTS):
            return stages
        if self.checkpoint and not (self.checkpoint.translates_directly or self._encoder_layers):
            raise UsageError(
                "method: auto can't teach this checkpoint the directions that the data lacks. It needs synthetic "
                f"pairs, and {self._data.cannot_draw} {WITHOUT_A_CURE}"
            )
        reason = "teaches the untrained directions without synthetic pairs"
        # Over a frozen encoder, transport has nothing to move.
        if self._value("model.freeze_encoder") is not True:
            self._choose("training.ot_relative_weight", 1.0, f"the paper's optimal transport {reason}")
        self._choose("training.agreement_weight", 0.1, f"the paper's agreement {reason}")
        self._choose("training.agreement_fraction", 0.125, "a few rows estimate it well", is_detail=True)
        wait = 0.0 if self.checkpoint else _ALIGNMENT_WAIT
        return {"training.alignment_start_step": (wait, "once the model can translate")}

    def _choose_fine_tuning(self, model: ModelFacts) -> None:
        self._choose_precision(model.size.hidden_size)
        self._fit_memory(model)
        rate = _RATE_FOR_UNIT_WEIGHTS * model.typical_weight / model.size.hidden_size
        rate = min(max(rate * (_LORA_RATE_FACTOR if self._is_on("model.lora") else 1), _LOWEST_RATE), _HIGHEST_RATE)
        reason = "in proportion to the checkpoint's weights and hidden size"
        self._choose("training.learning_rate", float(f"{rate:.0e}"), reason)
        self._choose_length(epochs=2, fewest=100, most=10_000)
        sets_dropout = any("drop" in key for key in self._value("model.config", {}))
        if model.has_dropout and not sets_dropout and self.steps <= self._steps_per_epoch:
            reason = "no row is seen twice, so dropout would only slow learning"
            self._choose("training.disable_dropout", True, reason, is_detail=True)

    def _fit_memory(self, model: ModelFacts) -> None:
        """Tries smaller micro-batches first, as they change no result; then LoRA; then recomputing the layers."""
        device, given = self._machine.device, self._given
        step_tokens = _CPU_STEP_TOKENS if device == "cpu" else _ACCELERATOR_STEP_TOKENS
        given_tokens = given.get("training.max_tokens_per_batch") or round(
            given.get(_ROWS, 0) * self._data.tokens_per_example
        )
        splits = [count for count in (1, 2, 4, 8) if step_tokens / count >= _FEWEST_BATCH_TOKENS]
        splits = [1] if given_tokens else splits
        settings = {key: choice.value for key, choice in self.choices.items()}
        for (lora, recomputes), split in product([(False, False), (True, False), (True, True)], splits):
            settings |= {"model.lora": lora, "model.freeze_embeddings": True, _RECOMPUTES: recomputes, **given}
            settings["training.max_tokens_per_batch"] = given_tokens or step_tokens // split
            if fits := model.size.training_bytes(settings, device) <= _USABLE_MEMORY * self._machine.free_bytes:
                break
        lora, recomputes = settings["model.lora"], settings[_RECOMPUTES]
        if model.is_half_precision and not lora and (fits or self._is_on("training.fp16")):
            self._choose("model.dtype", "float32", "small updates would vanish in half-precision weights")
        room = f"the free {self._machine.free_bytes / GIGABYTE:.0f} GB"
        if lora:
            self._choose("model.lora", {"r": 16, "alpha": 32}, f"training every weight would not fit {room}")
        else:
            self._choose("model.freeze_embeddings", True, "faster, and no worse")
        if not given_tokens:
            self._choose("training.max_tokens_per_batch", step_tokens // split, f"suits the {device} and its memory")
        if split > 1:
            self._choose("training.gradient_accumulation_steps", split, f"a whole step at once would not fit {room}")
        if recomputes:
            self._choose(_RECOMPUTES, True, f"slower, but nothing else fits {room}")

    def _choose_new_layers(self) -> None:
        """Chooses for a new model, and for the decoder over a pretrained encoder, whether or not that is new."""
        shape = self._shape()
        if _ROWS not in self._given:
            self._choose("training.max_tokens_per_batch", shape.step_tokens, "suits a model of this size")
        if "training.optim" not in self._given:
            self._choose("training.muon", True, "learns faster than AdamW in a model of this kind", is_detail=True)
        self._choose("training.label_smoothing_factor", 0.1, "the usual value for translation", is_detail=True)
        self._choose_precision(self._hidden_size or shape.hidden_size)
        if self._model and self._model.is_half_precision:
            self._choose("model.dtype", "float32", "small updates would vanish in half-precision weights")
        if self._encoder_layers:
            self._choose("training.weight_decay", 0.1, "keeps the decoder's weights small", is_detail=True)
            if self._machine.device == "cpu":
                reason = "the whole vocabulary's softmax would take most of a step"
                self._choose("training.sampled_tokens", _SAMPLED_TOKENS, reason, is_detail=True)
        if self.checkpoint:
            self._choose("training.learning_rate", shape.learning_rate / 2, "half that of a new decoder of this size")
            self._choose_length(epochs=4, fewest=300, most=30_000)
        else:
            self._choose("training.learning_rate", shape.learning_rate, "suits a new model of this size")
            self._choose_length(epochs=12 if self._encoder_layers else 10, fewest=1500, most=100_000)
        if self._model is None:
            self._choose_network(shape)

    @property
    def _hidden_size(self) -> int | None:
        """Returns that of the new layers, if the user has decided it."""
        if self._model:
            return self._model.size.hidden_size
        config = self._given.get("model.config")
        default = _DECODER_SHAPES[-1] if self._encoder_layers else _SHAPES[0]
        return config.get("d_model", default.hidden_size) if config else None

    def _shape(self) -> _Shape:
        shapes = _DECODER_SHAPES if self._encoder_layers else _SHAPES
        if size := self._hidden_size:
            return min(shapes, key=lambda shape: abs(math.log(shape.hidden_size / size)))
        minutes = math.inf if self._machine.device != "cpu" else self._machine.minutes or _USUAL_MINUTES
        if self._machine.half_precision and self._encoder_layers:
            minutes *= 2  # such a CPU takes about twice the steps
        examples = self._data.examples
        return next(each for each in shapes if examples >= each.fewest_examples and minutes >= each.fewest_cpu_minutes)

    def _choose_network(self, shape: _Shape) -> None:
        epochs, size = self.steps / self._steps_per_epoch, shape.hidden_size
        config: dict[str, float] = {"d_model": size}
        sides = ["decoder"] if self._encoder_layers else ["encoder", "decoder"]
        config |= {f"{side}_layers": shape.layers for side in sides}
        if not self._encoder_layers:
            config |= {f"{side}_attention_heads": max(4, size // 64) for side in sides}
            config["init_std"] = round(0.45 / size**0.5, 2)
        config["dropout"] = 0.0 if epochs < 6 else 0.1 if epochs < 30 else 0.3
        reason = f"sized for {self._data.examples:,} examples and this machine, with dropout for {epochs:.0f} epochs"
        self._choose("model.config", config, reason)
        vocabulary = max(shape.vocabulary, 2 * self._data.characters)
        self._choose("model.vocab_size", vocabulary, "the tokens that it writes, chosen from the training text")

    def _choose_precision(self, hidden_size: int) -> None:
        device, half = self._machine.device, self._machine.half_precision
        if self._is_on("training.fp16", "training.bf16"):
            return
        if half is None:
            self._choose("training.bf16", False, f"no half precision is fast and safe on this {device}", is_detail=True)
        elif hidden_size < _SMALLEST_FOR_HALF_PRECISION and not self._encoder_layers:
            self._choose(f"training.{half}", False, "the model is too small to gain from it", is_detail=True)
        else:
            self._choose(f"training.{half}", True, f"faster on this {device}", is_detail=True)

    def _choose_length(self, epochs: int, fewest: int, most: int) -> None:
        if "training.num_train_epochs" not in self._given:
            wanted = epochs * self._steps_per_epoch
            steps = max(_FEWEST_STEPS, min(max(wanted, fewest), most, 10 * wanted))
            self._choose("training.max_steps", steps, f"{steps / self._steps_per_epoch:.3g} epochs suit this much data")

    def _choose_schedule(self) -> None:
        steps = self.steps
        warmup = math.ceil(min(steps / 15, 100 if self._encoder_layers else 1000))
        self._choose("training.warmup_steps", warmup, "the learning rate rises first", is_detail=True)
        if not self.checkpoint and not {"training.lr_scheduler_type", _SCHEDULE_OPTIONS} & self._given.keys():
            falling = _DECODER_DECAY if self._encoder_layers else 1 - _NEW_MODEL_WAIT
            decay = {"num_decay_steps": max(1, round(steps * falling)), "decay_type": "linear"}
            self._choose("training.lr_scheduler_type", "warmup_stable_decay", "then it holds", is_detail=True)
            self._choose(_SCHEDULE_OPTIONS, decay, "and falls in the last stage", is_detail=True)
        self._choose("training.adam_beta2", 0.98, "the usual value for translation", is_detail=True)

    def _choose_saving(self) -> None:
        averaged = self._value("training.average_checkpoints", 0)
        interval = min(math.ceil(self.steps / max(2, 2 * averaged)), 500)
        if self._can_end_with_best() and self.steps >= FEWEST_EPOCHS_TO_OVERFIT * self._steps_per_epoch:
            reason = "several epochs may overfit, so the run ends with its best checkpoint"
            self._choose("training.load_best_model_at_end", True, reason, is_detail=True)
            self._choose("training.metric_for_best_model", self._data.best_metric, "decides which", is_detail=True)
            strategy = self._value("training.save_strategy", "steps")
            self._choose("training.eval_strategy", strategy, "validates each checkpoint", is_detail=True)
            interval = min(interval, math.ceil(self.steps / _VALIDATIONS))
        if self._is_on("training.load_best_model_at_end"):
            interval = self._value("training.eval_steps", interval)
        self._choose("training.save_steps", interval, "a stopped run resumes from the last checkpoint", is_detail=True)
        self._choose("training.save_total_limit", max(2, averaged), "older checkpoints are deleted", is_detail=True)
        if self._value("training.eval_strategy") == "steps":
            self._choose(
                "training.eval_steps", self._value("training.save_steps"), "at each checkpoint", is_detail=True
            )
        logging_steps = math.ceil(min(self.steps / 20, 100))
        self._choose("training.logging_steps", logging_steps, "enough points for a curve", is_detail=True)

    def _can_end_with_best(self) -> bool:
        """Tells whether the user has left the final weights open, and every checkpoint can be validated."""
        if (
            not self._data.best_metric
            or {"training.load_best_model_at_end", "training.average_checkpoints"} & self._given.keys()
        ):
            return False
        strategy = self._value("training.save_strategy", "steps")
        saves, validates = (self._value(f"training.{name}_steps") for name in ("save", "eval"))
        is_in_step = strategy == "epoch" or (strategy == "steps" and not (saves and validates and saves % validates))
        return is_in_step and self._value("training.eval_strategy", strategy) == strategy
