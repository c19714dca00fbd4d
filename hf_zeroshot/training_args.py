"""Defines `ZeroShotTrainingArguments`, and checks their values."""

import logging
import os
from dataclasses import dataclass, field, fields
from typing import Any

from transformers import IntervalStrategy, SchedulerType, Seq2SeqTrainingArguments
from transformers.training_args import OptimizerNames

from hf_zeroshot.common.devices import has_fast_bf16
from hf_zeroshot.common.errors import UsageError
from hf_zeroshot.recipe.schema import TRAINING_CHOICES, refuse_bad_values

logger = logging.getLogger(__name__)

ALIGNMENT_WEIGHTS = (
    "ot_weight",
    "ot_relative_weight",
    "agreement_weight",
    "sra_weight",
    "cl_weight",
    "crossconst_weight",
)
SYNTHETIC_KINDS = ("back_translation", "distillation", "autoencoding", "denoising", "retention", "formality")
SYNTHETIC_RATIOS = tuple(f"{kind}_ratio" for kind in SYNTHETIC_KINDS)
BUILT_IN_TERMS = ("ce", *(name.removesuffix("_weight") for name in ALIGNMENT_WEIGHTS), *SYNTHETIC_KINDS)


_STOCK_FIELDS = {setting.name: setting for setting in fields(Seq2SeqTrainingArguments)}
# Stock settings that are None unless given, and that the stock `__post_init__` fills in.
_FILLED_BY_STOCK = ("activation_checkpointing", "gradient_checkpointing", "eval_steps")


def _setting(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def _open(default: Any, description: str) -> Any:
    """Declares a setting that `method="auto"` may choose. None shows that the user did not give it."""
    return field(default=None, metadata={"help": description, "default": default})


def _open_stock(name: str) -> Any:
    return _open(_STOCK_FIELDS[name].default, _STOCK_FIELDS[name].metadata["help"])


def stock_default(name: str) -> Any:
    """Returns the value of a setting that is neither given nor chosen."""
    setting = ZeroShotTrainingArguments.__dataclass_fields__[name]
    return setting.metadata.get("default", setting.default)


@dataclass
class ZeroShotTrainingArguments(Seq2SeqTrainingArguments):
    """Extends `Seq2SeqTrainingArguments` with the settings of zero-shot training.

    With `method="auto"`, the trainer chooses each setting that you leave out, from the model, the data and the
    machine. Those settings are None here, and `trainer.args` has their values. Without `method`, every default is
    the stock one and the loss is plain cross-entropy.

    Args:
        Those of `Seq2SeqTrainingArguments`, and the fields below. Each field's `help` describes it.

    Example:
        >>> from hf_zeroshot import ZeroShotTrainingArguments
        >>> args = ZeroShotTrainingArguments("runs/tuned", method="auto", max_steps=500)
        >>> args.max_steps, args.learning_rate
        (500, None)
    """

    method: str | None = _setting(None, "`auto` chooses every setting that is not given, and logs each with a reason.")
    max_tokens_per_batch: int | None = _setting(
        None, "Padded tokens in one micro-batch on one device. Unset, batches are counted in rows."
    )
    verify_data: bool = _setting(True, "Stop if a script's text is plainly not the parallel text that it claims to be.")
    continue_from: str | None = _setting(
        None,
        "Another run's checkpoint: keeps its weights, optimiser and step, and takes these losses and this schedule.",
    )

    alignment_start_step: int = _open(0, "Steps of cross-entropy alone before the weighted terms join.")
    ot_weight: float = _setting(0.0, "Weight of the state mover's distance, a mean over pairs.")
    ot_relative_weight: float = _open(0.0, "Weight of that distance between states scaled to a mean norm of 1.")
    ot_solver: str = _setting("relaxed", "relaxed, exact or sinkhorn.")
    agreement_weight: float = _open(0.0, "Weight of the agreement term, per target token.")
    agreement_fraction: float = _open(1.0, "Estimate the agreement term on this share of each micro-batch's rows.")
    sra_weight: float = _setting(0.0, "Weight of the cosine distance between mean-pooled states.")
    cl_weight: float = _setting(0.0, "Weight of the contrastive term on mean-pooled states.")
    crossconst_weight: float = _setting(0.0, "Weight of KL(p(y|x) || p(y|y)), per target token.")
    extra_losses: dict[str, Any] | None = _setting(
        None, "Your own terms: {name: {function: 'pkg.mod:fn', weight: 0.1}}."
    )

    back_translation_ratio: float = _open(0.0, "Batches with a generated source, for each real batch.")
    back_translation_from: str = _open(
        "pivot", "Generate it from a pair's `pivot` side or its `target`; `monolingual` uses no pairs, only such text."
    )
    back_translation_teacher_share: float = _open(
        0.0, "How much of such a batch's target is the trained direction's distribution; the rest is the real text."
    )
    distillation_ratio: float = _open(0.0, "Batches with a target generated from the pivot side, for each real batch.")
    distillation_teacher_share: float = _open(
        0.0, "How much of such a target is the trained direction's distribution; the rest is its output."
    )
    autoencoding_ratio: float = _open(
        0.0, "Batches in which a sentence that is not in the pivot language is its own target, for each real batch."
    )
    denoising_ratio: float = _open(0.0, "Batches that rebuild a sentence from a damaged copy, for each real batch.")
    synthetic_start_step: int | None = _setting(
        None, "When those batches join. Unset: at alignment_start_step, or else once the model can generate them."
    )
    synthetic_refresh_steps: int | None = _setting(
        None, "Steps between rounds of generating them. Unset: an eighth of the run, and at most 100."
    )
    synthetic_reuse: float = _open(1.0, "How often each generated sentence is trained on.")
    synthetic_beams: int = _setting(1, "Beams when generating.")
    teacher_average_steps: int | None = _setting(
        None, "Steps that the EMA teacher averages over; 0 for none. Unset: an eighth of the run, and at most 300."
    )
    teacher: str | None = _setting(
        None, "A folder, Hub id or export that writes the synthetic pairs, in place of the model itself."
    )
    teacher_languages: dict[str, str] | None = _setting(
        None, "The teacher's tag for each code that it spells otherwise. A recipe's model.languages fills it."
    )
    zero_shot_directions: list[list[str]] | None = _setting(
        None, "The directions to generate for. Unset: every untrained pair of the training languages."
    )

    retain: list[str] | None = _setting(None, "Languages of the starting checkpoint to keep, without data of theirs.")
    retention_ratio: float = _setting(0.25, "Batches that keep those languages, for each real batch.")

    formality_ratio: float = _open(
        0.0, "Batches of real pairs marked with their target's form of address, for each real batch."
    )

    muon: bool = _open(False, "Train the layers' matrices with Muon and the rest with AdamW, in place of `optim`.")
    sampled_tokens: int = _open(
        0, "Estimate the softmax of cross-entropy from a batch's own tokens and this many others; 0 uses all."
    )
    average_checkpoints: int | None = _setting(None, "End with the mean weights of this many last checkpoints.")
    logging_nan_inf_filter: bool = _setting(False, "Unused: a loss that is not finite stops the run.")
    disable_dropout: bool = _open(False, "Train without dropout. The saved model keeps its own setting.")

    # These are declared again only to tell a value that the user gave from the stock default.
    learning_rate: float = _open_stock("learning_rate")
    max_steps: int = _open_stock("max_steps")
    num_train_epochs: float = _open_stock("num_train_epochs")
    per_device_train_batch_size: int = _open_stock("per_device_train_batch_size")
    gradient_accumulation_steps: int = _open_stock("gradient_accumulation_steps")
    warmup_steps: float = _open_stock("warmup_steps")
    lr_scheduler_type: SchedulerType | str = _open_stock("lr_scheduler_type")  # noqa: RUF009
    optim: OptimizerNames | str = _open_stock("optim")  # noqa: RUF009
    weight_decay: float = _open_stock("weight_decay")
    adam_beta2: float = _open_stock("adam_beta2")
    label_smoothing_factor: float = _open_stock("label_smoothing_factor")
    bf16: bool = _open_stock("bf16")
    fp16: bool = _open_stock("fp16")
    eval_strategy: IntervalStrategy | str = _open_stock("eval_strategy")  # noqa: RUF009
    load_best_model_at_end: bool = _open_stock("load_best_model_at_end")
    save_steps: float = _open_stock("save_steps")
    logging_steps: float = _open_stock("logging_steps")

    def __post_init__(self) -> None:
        defaults = {each.name: each.metadata["default"] for each in fields(self) if "default" in each.metadata}
        unset = [name for name in (*defaults, *_FILLED_BY_STOCK) if getattr(self, name, None) is None]
        if self.gradient_checkpointing is not None:
            unset = [name for name in unset if name != "activation_checkpointing"]
        self.__dict__.update({name: defaults[name] for name in unset if name in defaults})
        self.check()
        super().__post_init__()
        if self.bf16 and self.device.type == "cpu" and not has_fast_bf16(self.device):
            logger.warning(
                "warning: this processor has no bf16 instructions, so bf16 makes training slower. Set it to false."
            )
        if self.method == "auto":
            self.__dict__.update(dict.fromkeys(unset))

    def check(self) -> None:
        """Refuses settings that can't train. The trainer calls it again, since a hyperparameter search changes them."""
        refuse_bad_values({setting.name: getattr(self, setting.name, None) for setting in fields(self)})
        for setting in fields(self):
            name, value = setting.name, getattr(self, setting.name, None)
            # A search casts each value that it tries to the type of the old one.
            if type(value) is int and setting.type is float and name not in _STOCK_FIELDS:
                setattr(self, name, float(value))
            if name in TRAINING_CHOICES and value is not None:
                setattr(self, name, value.strip().lower())
        if self.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
            raise UsageError(
                "DeepSpeed is not supported: it would take an optimiser step for each synthetic batch. "
                "Remove `deepspeed`, and shard the model with FSDP instead."
            )
        for name in self.extra_losses or ():
            # A user's term may have had one of these names before there was a built-in one.
            is_newer = name in ("autoencoding", "retention", "formality")
            if name in BUILT_IN_TERMS and (not is_newer or name in self.synthetic_ratios):
                raise UsageError(f"extra_losses: '{name}' is the name of a built-in term. Choose another.")

    @property
    def synthetic_ratios(self) -> dict[str, float]:
        """Returns the ratio of each kind of synthetic batch that is on."""
        ratios = {
            kind: getattr(self, f"{kind}_ratio") for kind in SYNTHETIC_KINDS if kind != "retention" or self.retain
        }
        return {kind: ratio for kind, ratio in ratios.items() if ratio}

    @property
    def uses_monolingual_text(self) -> bool:
        return bool(self.autoencoding_ratio or self.denoising_ratio or self.back_translation_ratio)

    @property
    def first_synthetic_step(self) -> int:
        return self.alignment_start_step if self.synthetic_start_step is None else self.synthetic_start_step

    @property
    def active_terms(self) -> list[str]:
        """Names the weights that are above 0."""
        extra = [f"extra_losses.{name}" for name, term in (self.extra_losses or {}).items() if term["weight"]]
        return [name for name in ALIGNMENT_WEIGHTS if getattr(self, name)] + extra

    @property
    def active_settings(self) -> list[str]:
        """Names the weights and ratios that are above 0."""
        return self.active_terms + [f"{kind}_ratio" for kind in self.synthetic_ratios]
