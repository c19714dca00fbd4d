"""Chooses a run's settings from facts about the model, the data and the machine, with a reason for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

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
_SMALLEST_FOR_BF16 = 256
_FEWEST_STEPS = 10
# The fraction of a run before synthetic pairs start, in which their teacher learns from the real ones.
_CHECKPOINT_WAIT, _NEW_LANGUAGE_WAIT, _NEW_MODEL_WAIT = 0.25, 0.4, 0.7
_ROWS, _SCHEDULE_OPTIONS = "training.per_device_train_batch_size", "training.lr_scheduler_kwargs"
_RECOMPUTES = "training.activation_checkpointing"
_RATIOS = ("training.distillation_ratio", "training.back_translation_ratio")
_SOFT_TARGETS = ("training.distillation_teacher_share", "training.back_translation_teacher_share")


@dataclass(frozen=True)
class ModelFacts:
    """Describes a model that exists already."""

    size: ModelSize
    is_pretrained: bool
    typical_weight: float  # the median root mean square of the layers' matrices
    has_dropout: bool
    can_align: bool  # whether it can be asked for an untrained direction
    is_half_precision: bool = False  # whether the weights that train are


@dataclass(frozen=True)
class DataFacts:
    """Describes the training pairs. Estimates are good enough."""

    examples: int  # a pair counts once for each direction
    tokens_per_example: float  # as `max_tokens_per_batch` counts them
    trained_directions: int  # without those that `join_on` adds
    untrained_directions: int
    has_new_language: bool = False  # one that the checkpoint could not write before
    has_address_rule: bool = False  # whether the form of address can be read in a target language
    characters: int = 0  # distinct ones, which only a new tokenizer needs


@dataclass(frozen=True)
class MachineFacts:
    """Describes where the run trains."""

    device: str  # torch's name for its type
    free_bytes: int  # before the model is loaded
    has_fast_bf16: bool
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


def choose_settings(
    model: ModelFacts | None, data: DataFacts, machine: MachineFacts, given: Mapping[str, Any]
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
    """
    chooser = _Chooser(model, data, machine, given)
    if given.get("training.method") == "auto":
        chooser.choose_all()
    chooser.choose_dependent()
    return chooser.choices


def needed_bytes(size: ModelSize, machine: MachineFacts, settings: Mapping[str, Any]) -> int:
    """Estimates the bytes that a run needs on one device, from its settings by recipe key."""

    def is_on(*keys: str) -> bool:
        return any(map(settings.get, keys))

    has_ema_teacher = is_on(*_RATIOS) and settings.get("training.teacher_average_steps") != 0
    return size.training_bytes(
        settings.get("training.max_tokens_per_batch") or 0,
        lora=is_on("model.lora"),
        teachers=has_ema_teacher + is_on("data.retain", "training.retain"),
        recomputes=is_on(_RECOMPUTES, "training.gradient_checkpointing"),
        device=machine.device,
        mixed_precision=is_on("training.bf16", "training.fp16"),
        trains_embeddings=not is_on("model.lora", "model.freeze_embeddings"),
        aligns=is_on(*(f"training.{name}" for name in ALIGNMENT_WEIGHTS)),
    )


class _Chooser:
    """Applies the rules in order, so that each sees the user's values and the earlier choices."""

    def __init__(
        self, model: ModelFacts | None, data: DataFacts, machine: MachineFacts, given: Mapping[str, Any]
    ) -> None:
        self._model, self._data, self._machine, self._given = model, data, machine, given
        self._checkpoint = model if model and model.is_pretrained else None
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
    def _steps(self) -> int:
        if (steps := self._value("training.max_steps", -1)) > 0:
            return steps
        return math.ceil(self._value("training.num_train_epochs", 3) * self._steps_per_epoch)

    def choose_all(self) -> None:
        self._choose_synthetic_pairs()
        if self._checkpoint:
            self._choose_fine_tuning(self._checkpoint)
        else:
            self._choose_new_model()
        self._choose_schedule()
        self._choose_saving()

    def _choose_synthetic_pairs(self) -> None:
        data = self._data
        if self._model and not self._model.can_align:
            return
        if data.has_address_rule:
            ratio = 0.25 if self._checkpoint else 0.125
            self._choose("training.formality_ratio", ratio, "teaches formal and informal address, for --formality")
        if not data.untrained_directions:
            return
        untrained = data.untrained_directions / max(1, data.trained_directions)
        ratio = round(min(0.75, 1.5 * untrained), 2) if self._checkpoint else 1.0
        self._choose("training.distillation_ratio", ratio, "untrained directions learn from the pivot's output")
        self._choose("training.back_translation_ratio", ratio, "and from the same pairs reversed")
        if self._is_on(*_RATIOS):
            # Soft targets come from the model itself, and would outweigh what an external teacher writes.
            for key in () if self._is_on("training.teacher") else _SOFT_TARGETS:
                self._choose(key, 0.7, "the teacher's probabilities teach more than one word does", is_detail=True)
            if not self._checkpoint:
                self._choose("training.synthetic_reuse", 2.0, "halves the time spent generating pairs", is_detail=True)

    def _choose_fine_tuning(self, model: ModelFacts) -> None:
        self._choose_precision(model.size.hidden_size)
        self._fit_memory(model)
        rate = _RATE_FOR_UNIT_WEIGHTS * model.typical_weight / model.size.hidden_size
        rate = min(max(rate * (_LORA_RATE_FACTOR if self._is_on("model.lora") else 1), _LOWEST_RATE), _HIGHEST_RATE)
        reason = "in proportion to the checkpoint's weights and hidden size"
        self._choose("training.learning_rate", float(f"{rate:.0e}"), reason)
        self._choose_length(epochs=2, fewest=100, most=10_000)
        sets_dropout = any("drop" in key for key in self._value("model.config", {}))
        if model.has_dropout and not sets_dropout and self._steps <= self._steps_per_epoch:
            reason = "no row is seen twice, so dropout would only slow learning"
            self._choose("training.disable_dropout", True, reason, is_detail=True)
        self._choose("evaluation.baseline", True, "scores the checkpoint first, to show before and after")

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
            if fits := needed_bytes(model.size, self._machine, settings) <= _USABLE_MEMORY * self._machine.free_bytes:
                break
        lora, recomputes = settings["model.lora"], settings[_RECOMPUTES]
        if model.is_half_precision and fits and not lora:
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

    def _choose_new_model(self) -> None:
        shape = self._shape()
        if _ROWS not in self._given:
            self._choose("training.max_tokens_per_batch", shape.step_tokens, "suits a model of this size")
        if "training.optim" not in self._given:
            self._choose("training.muon", True, "learns faster than AdamW from random weights", is_detail=True)
        self._choose("training.learning_rate", shape.learning_rate, "suits a new model of this size")
        self._choose("training.label_smoothing_factor", 0.1, "the usual value for a new model", is_detail=True)
        self._choose_precision(self._hidden_size or shape.hidden_size)
        self._choose_length(epochs=10, fewest=1500, most=100_000)
        if self._model is None:
            self._choose_network(shape)

    @property
    def _hidden_size(self) -> int | None:
        """Returns that of a new model, if the user has decided it."""
        if self._model:
            return self._model.size.hidden_size
        config = self._given.get("model.config")
        return config.get("d_model", _SHAPES[0].hidden_size) if config else None

    def _shape(self) -> _Shape:
        if size := self._hidden_size:
            return min(_SHAPES, key=lambda shape: abs(math.log(shape.hidden_size / size)))
        minutes = math.inf if self._machine.device != "cpu" else self._machine.minutes or 0
        examples = self._data.examples
        return next(each for each in _SHAPES if examples >= each.fewest_examples and minutes >= each.fewest_cpu_minutes)

    def _choose_network(self, shape: _Shape) -> None:
        epochs, size = self._steps / self._steps_per_epoch, shape.hidden_size
        config: dict[str, float] = {"d_model": size, "encoder_layers": shape.layers, "decoder_layers": shape.layers}
        config |= {f"{side}_attention_heads": max(4, size // 64) for side in ("encoder", "decoder")}
        config |= {
            "init_std": round(0.45 / size**0.5, 2),
            "dropout": 0.0 if epochs < 6 else 0.1 if epochs < 30 else 0.3,
        }
        reason = f"sized for {self._data.examples:,} examples and this machine, with dropout for {epochs:.0f} epochs"
        self._choose("model.config", config, reason)
        vocabulary = max(shape.vocabulary, 2 * self._data.characters)
        self._choose("model.vocab_size", vocabulary, "tokens to learn from the training text")

    def _choose_precision(self, hidden_size: int) -> None:
        device = self._machine.device
        if self._is_on("training.fp16"):
            return
        if not self._machine.has_fast_bf16:
            self._choose("training.bf16", False, f"this {device} has no fast bf16", is_detail=True)
        elif hidden_size < _SMALLEST_FOR_BF16:
            self._choose("training.bf16", False, "the model is too small to gain from it", is_detail=True)
        else:
            self._choose("training.bf16", True, f"faster on this {device}", is_detail=True)

    def _choose_length(self, epochs: int, fewest: int, most: int) -> None:
        if "training.num_train_epochs" not in self._given:
            wanted = epochs * self._steps_per_epoch
            steps = max(_FEWEST_STEPS, min(max(wanted, fewest), most, 10 * wanted))
            self._choose("training.max_steps", steps, f"{steps / self._steps_per_epoch:.3g} epochs suit this much data")

    def _choose_schedule(self) -> None:
        steps = self._steps
        warmup = math.ceil(min(steps / 15, 1000))
        self._choose("training.warmup_steps", warmup, "the learning rate rises first", is_detail=True)
        if not self._checkpoint and not {"training.lr_scheduler_type", _SCHEDULE_OPTIONS} & self._given.keys():
            decay = {"num_decay_steps": max(1, round(steps * (1 - _NEW_MODEL_WAIT))), "decay_type": "linear"}
            self._choose("training.lr_scheduler_type", "warmup_stable_decay", "then it holds", is_detail=True)
            self._choose(_SCHEDULE_OPTIONS, decay, "and falls in the last stage", is_detail=True)
        self._choose("training.adam_beta2", 0.98, "the usual value for translation", is_detail=True)

    def _choose_saving(self) -> None:
        averaged = self._value("training.average_checkpoints", 0)
        interval = min(math.ceil(self._steps / max(2, 2 * averaged)), 500)
        if self._is_on("training.load_best_model_at_end"):
            interval = self._value("training.eval_steps", interval)
        self._choose("training.save_steps", interval, "a stopped run resumes from the last checkpoint", is_detail=True)
        self._choose("training.save_total_limit", max(2, averaged), "older checkpoints are deleted", is_detail=True)
        if self._value("training.eval_strategy") == "steps":
            self._choose(
                "training.eval_steps", self._value("training.save_steps"), "at each checkpoint", is_detail=True
            )
        logging_steps = math.ceil(min(self._steps / 20, 100))
        self._choose("training.logging_steps", logging_steps, "enough points for a curve", is_detail=True)

    def choose_dependent(self) -> None:
        steps, makes_pairs = self._steps, self._is_on(*_RATIOS)
        self._choose("training.synthetic_start_step", *self._start_of_pairs(), is_detail=True)
        reason = "steps between rounds of generating pairs"
        self._choose("training.synthetic_refresh_steps", max(1, min(steps // 8, 100)), reason, is_detail=True)
        if makes_pairs and (self._is_on(*_SOFT_TARGETS) or not self._is_on("training.teacher")):
            span, reason = max(1, min(steps // 8, 300)), "an average of the weights is a steadier teacher"
        else:
            span, reason = 0, "the model teaches no pairs itself"
        self._choose("training.teacher_average_steps", span, reason, is_detail=True)

    def _start_of_pairs(self) -> tuple[int, str]:
        if start := self._value("training.alignment_start_step"):
            return start, "with the alignment terms"
        if not self._is_on(*_RATIOS) or self._is_on("training.teacher", "training.continue_from"):
            return 0, "nothing has to be learnt first"
        wait = _NEW_LANGUAGE_WAIT if self._data.has_new_language else _CHECKPOINT_WAIT
        wait = wait if self._checkpoint else _NEW_MODEL_WAIT
        return round(self._steps * wait), "the teacher first learns from the real pairs"
