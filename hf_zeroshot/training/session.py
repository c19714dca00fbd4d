"""Holds what lasts for one call of `train`, and runs its steps."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import astuple, fields, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import AutocastKwargs
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel, TrainerState

from hf_zeroshot.common.changes import changed, evaluating, kept_modes
from hf_zeroshot.common.devices import free_bytes, release_memory, without_cudnn_attention
from hf_zeroshot.common.errors import RunError, is_out_of_memory
from hf_zeroshot.common.progress import surviving_lost_output, write_line
from hf_zeroshot.data.batches import model_inputs
from hf_zeroshot.data.streaming import TextStream
from hf_zeroshot.losses.chunked import SampledHead, sampled_tokens
from hf_zeroshot.losses.objective import Step, StepSeed, StockStep, Term
from hf_zeroshot.models.backbones import IGNORED_LABEL, Backbone, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, REAL, Batch, Inputs
from hf_zeroshot.models.family import has_pretrained_encoder
from hf_zeroshot.models.memory import linear_features
from hf_zeroshot.models.metadata import ModelMetadata
from hf_zeroshot.synthetic.kinds import start_steps
from hf_zeroshot.training import sharding
from hf_zeroshot.training.auto import dropout_rates
from hf_zeroshot.training.batches import DataModule, without_peft
from hf_zeroshot.training.callbacks import Monitor, Stopwatch
from hf_zeroshot.training.checkpoints import Checkpoints, diverged, load_weights, refuse_non_finite
from hf_zeroshot.training.encoder_states import FrozenStates
from hf_zeroshot.training.synthetic_data import SyntheticData, snapshot
from hf_zeroshot.training_args import BUILT_IN_TERMS, ZeroShotTrainingArguments

if TYPE_CHECKING:
    from hf_zeroshot.trainer import ZeroShotTrainer

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# Where a micro-batch's dictionary lists the other batches that share its passes.
SHARING_KEY = "zeroshot_sharing"

# Older versions of torch cache a weight's cast from a pass without gradients, and hand it to the passes with them.
_AUTOCAST = AutocastKwargs(cache_enabled=torch.__version__ >= "2.13")
_CHECKPOINT = "_gradient_checkpointing_func"
_DROPOUT_LEVELS = 2**16
# The host's time to start a pass, as padded tokens of arithmetic times the square of the model's width.
_CPU_PASS_COST, _ACCELERATOR_PASS_COST = 1e6, 2e9
# An upper bound of what the backward pass keeps, for each token and each number that enters or leaves a linear layer.
_BYTES_PER_FEATURE = 6
# A loss must exceed both of these multiples to count as diverged. Some models start far above guessing.
_TIMES_GUESSING, _TIMES_FIRST = 3, 2
# The fraction of the last stage that must pass before a checkpoint can be the best.
_TIME_TO_TAKE_EFFECT = 0.25


def unwrapped(model: nn.Module) -> nn.Module:
    """Takes off DDP and `torch.compile`. accelerate's own function visits every submodule, which slows a short step."""
    inner = model.module if isinstance(model, DistributedDataParallel) else vars(model).get("_orig_mod")
    inner = model._modules.get("_orig_mod", inner)
    return model if inner is None else unwrapped(inner)


def inside_wrapper(model: nn.Module, accelerator: Accelerator, passes: Callable[[], Result]) -> Result:
    """Runs any passes over a model's parts as if they were its `forward`. DDP and FSDP act only around that call."""

    def forward(**_: object) -> Result:
        with accelerator.autocast(_AUTOCAST):
            return passes()

    is_compiled = accelerator.state.dynamo_plugin.backend != "NO"
    with changed(unwrapped(model), forward=torch.compiler.disable(forward) if is_compiled else forward):
        return model(input_ids=None)


def own_pass(model: nn.Module, inputs: Inputs, batch: Batch, backbone: Backbone) -> partial:
    """Returns the model's own forward pass over a batch, ready to be called inside the wrapper."""
    stock = backbone.stock_inputs(model_inputs({**inputs, **batch.as_inputs()}))
    return partial(unwrapped(model).forward, **stock, use_cache=False)


def step_of(
    model: nn.Module, inputs: Inputs, data: DataModule, backbone: Backbone, users_loss: Callable | None = None
) -> Step:
    """Returns the `Step` of a micro-batch. It takes the model's own forward pass only where it has to."""
    batch = data.batch_of(inputs)
    if batch.origin != REAL or (data.has_known_passes and not users_loss):
        return Step(backbone, data.family_if_any, batch)
    stock = own_pass(model, inputs, batch, backbone)
    return StockStep(backbone, data.family_if_any, batch, own_pass=stock, users_loss=users_loss)


@contextmanager
def seeded(stacks: Iterable[nn.Module], seed: StepSeed, device: torch.device, is_compiled: bool) -> Iterator[None]:
    """Seeds LayerDrop and dropout for one micro-batch.

    LayerDrop draws on the CPU's generator, which is seeded by the step alone, so every process drops the same layers,
    as FSDP needs. Dropout must differ between micro-batches, so it draws elsewhere.
    """
    by_step, by_place = (
        int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
        for numbers in ((seed.seed, seed.step), (seed.seed, seed.step, seed.place))
    )
    with ExitStack() as hooks:
        if device.type != "cpu":
            torch.manual_seed(by_place)
        torch.default_generator.manual_seed(by_place if device.type == "cpu" and is_compiled else by_step)
        if device.type == "cpu" and not is_compiled:
            kernels = _CpuKernels(seed.place)
            for stack in stacks:
                hooks.enter_context(stack.register_forward_pre_hook(kernels.open))
                hooks.enter_context(stack.register_forward_hook(kernels.close, always_call=True))
                # A checkpointed layer runs again in the backward pass, past all hooks, and must draw the same masks.
                for layer in stack.modules():
                    if checkpoint := vars(layer).get(_CHECKPOINT):
                        hooks.enter_context(changed(layer, **{_CHECKPOINT: partial(kernels.replayable, checkpoint)}))
        yield


class _CpuKernels(TorchFunctionMode):
    """Replaces dropout and attention while a model trains on a CPU.

    It acts only in this thread, and only between `open` and `close`, so no other model meets it.
    """

    def __init__(self, place: int) -> None:
        super().__init__()
        self._place = place
        self._depth = 0

    def open(self, *_: object) -> None:
        self._depth += 1
        if self._depth == 1:
            self.__enter__()

    def close(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self.__exit__(None, None, None)

    def replayable(self, checkpoint: Callable[..., object], layer: Callable[..., object], *inputs: object) -> object:
        def within(*arguments: object) -> object:
            self.open()
            try:
                return layer(*arguments)
            finally:
                self.close()

        return checkpoint(within, *inputs)

    def __torch_function__(
        self, func: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if func is functional.scaled_dot_product_attention and torch.is_autocast_enabled("cpu"):
            # Its backward pass is ten times slower in bf16.
            exact = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, (args, kwargs or {}))
            with torch.autocast("cpu", enabled=False):
                return func(*exact[0], **exact[1]).to(torch.get_autocast_dtype("cpu"))
        return (self._dropout if func is functional.dropout else func)(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """Draws a mask from 16 raw bits a value. Torch would draw it on LayerDrop's generator."""
        dropped = round(p * _DROPOUT_LEVELS)
        if not training or inplace or not 0 < dropped < _DROPOUT_LEVELS or input.device.type != "cpu":
            return functional.dropout(input, p, training, inplace)
        # Seeded from torch's generator, so that gradient checkpointing replays the same mask.
        bits = np.random.SFC64([int(torch.randint(2**62, ())), self._place]).random_raw((input.numel() + 3) // 4)
        kept = bits.view(np.uint16)[: input.numel()] >= dropped
        mask = torch.from_numpy(kept * np.float32(_DROPOUT_LEVELS / (_DROPOUT_LEVELS - dropped)))
        return (input * mask.view(input.shape)).to(input.dtype)


class GradientAccumulator:
    """Runs the micro-batches of each step in turn: together where that saves time, and in pieces where memory is short.

    A backward pass that fails leaves part of its gradient behind. So when memory runs out, the step's gradient is
    cleared and all its micro-batches so far run again, in smaller passes. Each one's loss is divided by the whole
    step's tokens, so the gradient is the same. Several processes talk during a pass, so there the run has to stop.

    Args:
        args: The trainer's.
        on_repeat: Forgets whatever else the step's passes have recorded.
    """

    def __init__(self, args: ZeroShotTrainingArguments, on_repeat: Callable[[], None]) -> None:
        self._args, self._on_repeat = args, on_repeat
        self._step: list[Callable[[], Tensor]] = []
        self._running: Sequence[Batch] = ()
        self._most_tokens = math.inf
        self._most_shared_tokens = self._spare_tokens = 0.0

    def allow_sharing(self, backbone: Backbone) -> None:
        """Lets batches share a pass if the padding that this adds costs less than a pass, and memory has room."""
        device, weights = self._args.device, backbone.model.parameters()
        # Gradients, the optimiser's two moments and a teacher are still to come.
        room = free_bytes(device) - 4 * sum(weight.nbytes for weight in weights if weight.requires_grad)
        self._most_shared_tokens = room / (_BYTES_PER_FEATURE * max(1, linear_features(backbone.stacks())))
        width = backbone.head.projection.weight.size(1)
        self._spare_tokens = (_CPU_PASS_COST if device.type == "cpu" else _ACCELERATOR_PASS_COST) / width**2

    def pieces(
        self, micro_batches: Sequence[Inputs], sharing: Callable[[Batch], bool] = lambda _: False
    ) -> Iterator[Inputs]:
        """Yields the inputs of each pass. The last micro-batch is in the last.

        Args:
            micro_batches: One real micro-batch, after the synthetic ones that go with it.
            sharing: Tells whether a batch may share its passes. By default none does.
        """
        groups: list[tuple[Inputs, list[Batch]]] = []
        for inputs in reversed(micro_batches):
            batch = inputs[BATCH_KEY]
            open_groups = (group for _, group in groups if sharing(batch) and sharing(group[0]))
            if group := next((group for group in open_groups if self._pays(group, batch)), None):
                group.append(batch)
            else:
                groups.append((inputs, [batch]))
        for inputs, group in reversed(groups):
            if len(group) > 1:
                self._running = group
                yield {**inputs, SHARING_KEY: group[1:]}
                continue
            rows = group[0].rows
            parts = math.ceil(rows / max(1, int(min(rows, rows * self._most_tokens / _padded_tokens(group)))))
            for start, end in pairwise(rows * number // parts for number in range(parts + 1)):
                piece = inputs if parts == 1 else _rows_of(inputs, slice(start, end))
                self._running = [piece[BATCH_KEY]]
                yield piece

    def _pays(self, group: list[Batch], batch: Batch) -> bool:
        together = _padded_tokens([*group, batch])
        added = together - _padded_tokens(group) - _padded_tokens([batch])
        return together <= min(self._most_shared_tokens, self._most_tokens) and added <= self._spare_tokens

    def fitting(self, work: Callable[[], Result], start_again: Callable[[], Result] | None = None) -> Result:
        """Does the work. If it does not fit, repeats it, or what `start_again` does, on ever smaller `pieces`."""
        while True:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink()
            # Only now has the error let go of the failed pass's tensors.
            release_memory(self._args.device)
            work = start_again or work

    def add(self, model: nn.Module, passes: Callable[[], Tensor], ends_step: bool) -> Tensor:
        """Runs the forward and backward passes over the `pieces` of one micro-batch, and returns their loss."""

        def start_again() -> Tensor:
            model.zero_grad()
            self._on_repeat()
            for earlier in self._step:
                earlier()
            return passes()

        loss = self.fitting(passes, start_again)
        self._step = [] if ends_step else [*self._step, passes]
        return loss

    def _shrink(self) -> None:
        rows, tokens = self._running[0].rows, _padded_tokens(self._running)
        if self._args.world_size > 1:
            raise RunError(
                "Out of memory. One of several processes can't split a batch by itself. Halve max_tokens_per_batch, "
                "double gradient_accumulation_steps, and go on from the last checkpoint with continue_from."
            )
        if len(self._running) > 1:
            self._most_shared_tokens = 0
            return
        if rows == 1:
            raise RunError(
                f"Out of memory for a single sentence pair, padded to {tokens} tokens. "
                "Set activation_checkpointing, train with LoRA (model.lora), drop long pairs "
                "(data.filters.max_tokens), or use a smaller model."
            )
        if self._most_tokens == math.inf:
            logger.warning("Out of memory, so micro-batches are now split. It is slower, with the same gradient.")
        self._most_tokens = tokens // rows * math.ceil(rows / 2)


def _padded_tokens(batches: Sequence[Batch]) -> int:
    width = max(batch.input_ids.size(1) for batch in batches) + max(batch.labels.size(1) for batch in batches)
    return width * sum(batch.rows for batch in batches)


def _rows_of(inputs: Inputs, rows: slice) -> Inputs:
    batch: Batch = inputs[BATCH_KEY]

    def cut(value: object) -> object:
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
        return cast(Sequence, value)[rows] if has_rows and len(cast(Sequence, value)) == batch.rows else value

    parts: Inputs = {field.name: cut(getattr(batch, field.name)) for field in fields(batch)}
    parts["label_positions"] = (parts["labels"].flatten() != IGNORED_LABEL).nonzero()[:, 0]
    return {name: cut(value) for name, value in inputs.items()} | {BATCH_KEY: replace(batch, **parts)}


class Stages:
    """Says when terms join the loss, notes in the model those that have run, and forgets an earlier best checkpoint.

    Without that, a run could end with weights from before its cure, since these score best in the trained directions.
    """

    def __init__(self, args: ZeroShotTrainingArguments, data: DataModule, checkpoints: Checkpoints) -> None:
        starts = sorted(start_steps(args).items(), key=lambda item: item[1])
        self._data = data
        self._starts = {name.removesuffix("_weight").removesuffix("_ratio"): start for name, start in starts}
        # For a checkpoint that does not list them, those that were due are taken to have run.
        done = 0 if checkpoints.continues_another_run else checkpoints.start_step
        self.have_run = checkpoints.saved.get("have_run", [name for name, at in self._starts.items() if at < done])
        if ModelMetadata.read(data.model.config):
            self._write()

    def note(self, name: str) -> None:
        """Notes that a term has run. A kind of pair may never do so, if none of its sentences is fit to train on."""
        if name in self._starts and name not in self.have_run:
            self.have_run.append(name)
            self._write()

    def _write(self) -> None:
        built_in = (name for name in self._starts if name in self.have_run and name in BUILT_IN_TERMS)
        self._data.note(methods=(name.removesuffix("_relative") for name in built_in))

    def begin_step(self, state: TrainerState) -> None:
        step, last = state.global_step, max(self._starts.values(), default=0)
        joining = [name for name, start in self._starts.items() if step == start > 0]
        if joining and state.is_world_process_zero:
            write_line(
                f"Step {step:,} of {state.max_steps:,}: the loss now includes {', '.join(joining)}, so it rises. "
                "ce is still that of the real pairs alone."
            )
        if last and step in (last, last + int(_TIME_TO_TAKE_EFFECT * (state.max_steps - last))):
            state.best_metric = state.best_model_checkpoint = state.best_global_step = None


class Session:
    """Starts a run's parts, feeds each step its real and synthetic batches, and tests the weights that they leave.

    Args:
        trainer: Whose `train` was called.
        resume: What that was given as `resume_from_checkpoint`.
    """

    def __init__(self, trainer: "ZeroShotTrainer", resume: str | bool | None) -> None:
        self._trainer, self._args, self._accelerator = trainer, trainer.args, trainer.accelerator
        self.checkpoints = Checkpoints(trainer.args, resume)
        self.synthetic: SyntheticData | None = None
        self._monitor = Monitor(trainer.accelerator, [*BUILT_IN_TERMS, *(trainer.args.extra_losses or ())])
        self._accumulator = GradientAccumulator(trainer.args, self._monitor.forget_step)
        self._starting_model: PreTrainedModel | None = None
        self._states: FrozenStates | None = None
        self._last_step: list[Inputs] = []
        self._running: list[Inputs] = []  # a real micro-batch, and the synthetic ones that go with it
        self._first_loss = self.checkpoints.saved.get("first_loss")
        self._work: dict[str, Tensor | float] = {"samples": 0, "tokens": 0}
        self._cleanup = ExitStack()

    @contextmanager
    def running(self, trial: object) -> Iterator[None]:
        """Surrounds the stock loop, and then averages the last checkpoints if that is asked for."""
        trainer = self._trainer
        if self._args.retain:
            # Before a checkpoint's weights replace those of the start.
            new = trainer.model_init and without_peft(trainer.call_model_init(trial))
            self._starting_model = snapshot(new) if new else trainer.copy_of_model()
            generation = self._starting_model.generation_config
            generation.suppress_tokens = [*(generation.suppress_tokens or ()), *trainer.not_retained] or None
        trainer.add_callback(self._monitor)
        self._cleanup.callback(trainer.remove_callback, self._monitor)
        # With a limit, the stock trainer ends by deleting whatever is named like a checkpoint.
        unlimited = changed(self._args, save_total_limit=None)
        with self._cleanup, surviving_lost_output(), without_cudnn_attention(), unlimited, self._monitor.watching():
            yield
        if averaged := list(filter(Path.is_dir, self.checkpoints.to_average())):
            load_weights(unwrapped(trainer.model), averaged)
        self._refuse_diverged()

    def begin(self, loader: object, steps: int) -> None:
        """Starts the parts that need the final model and the run's length."""
        args, saved, is_sharded = self._args, self.checkpoints.saved, self._trainer.is_fsdp_enabled
        data = self._data = self._trainer.data_module
        model, lasting = data.model, self._cleanup.enter_context
        if not self.checkpoints.start or self.checkpoints.continues_another_run:
            data.refuse_idle_terms(steps)
        self._rows_read = data.dataset.rows_read if isinstance(data.dataset, TextStream) else []
        if len(saved.get("rows_read", ())) == len(self._rows_read):
            self._rows_read[:] = saved.get("rows_read", ())
        if has_pretrained_encoder(model.config):
            text = data.corpus if data.is_whole_text else data.dataset
            self._states = FrozenStates(model.encoder, args, text, not (is_sharded or hasattr(model, "peft_config")))
            lasting(changed(model.encoder, frozen_states=self._states))
        if args.synthetic_ratios:
            self.synthetic = SyntheticData(self._trainer, steps, loader, self.checkpoints, self._starting_model)
            if self._states:
                self._states.expect(self.synthetic.new_sources())
            # Under FSDP every process must make the same passes.
            if not is_sharded:
                self._accumulator.allow_sharing(backbone_of(model))
        if args.disable_dropout:
            for module, name in dropout_rates(model):
                lasting(changed(module, **{name: 0.0}))
        lasting(kept_modes(model))
        if args.world_size > 1 and not is_sharded:
            self._prepare_for_ddp(model)
        self._stacks = backbone_of(model).stacks() if data.has_known_passes else []
        self._stages = Stages(self.synthetic.args if self.synthetic else args, data, self.checkpoints)
        self._trainer.stopwatch = Stopwatch(saved)

    def _prepare_for_ddp(self, model: nn.Module) -> None:
        """Lets DDP's reducer cope with weights that a step leaves out, or uses in more than one pass."""
        # LayerDrop leaves some out, and so does a first stage. Unless it looks for them, the reducer waits for ever.
        self._accelerator.ddp_handler.find_unused_parameters = True
        self._accelerator.ddp_handler.static_graph = False
        for layer in model.modules():
            if checkpoint := vars(layer).get(_CHECKPOINT):
                self._cleanup.enter_context(changed(layer, **{_CHECKPOINT: partial(checkpoint, use_reentrant=False)}))

    def prepare_step(self, micro_batches: Sequence[Inputs]) -> list[Inputs]:
        """Renews the synthetic pairs that are due, and readies the real micro-batches. Every process must call it."""
        state = self._trainer.state
        self._stages.begin_step(state)
        if self._states:
            self._states.begin_step(state.global_step)
        if self.synthetic:
            self.synthetic.prepare(state.global_step)
        self._last_step = self._data.prepare_step(micro_batches, self._accelerator)
        self._work["samples"] += self._last_step[0][BATCH_KEY].share.rows
        self._work["tokens"] += self._last_step[0][BATCH_KEY].share.tokens
        if self._first_loss is None:
            self._first_loss = self._cross_entropy()
        return self._last_step

    def accumulate(
        self, model: nn.Module, inputs: Inputs, backward: Callable[[Inputs], Tensor], may_share: bool
    ) -> Tensor:
        """Adds the gradient of a real micro-batch and of the synthetic ones that go with it, and returns their loss.

        Args:
            model: As the stock loop has wrapped it.
            inputs: The real micro-batch.
            backward: Runs one pass, forward and backward.
            may_share: Whether `backward` also trains on the batches under `SHARING_KEY`.
        """
        args, share, step = self._args, inputs[BATCH_KEY].share, self._trainer.state.global_step
        synthetic = self.synthetic.batches(step, share.place) if self.synthetic else []
        batches = [*(replace(batch, share=share).to(args.device).as_inputs() for batch in synthetic), inputs]
        is_aligning = args.active_terms and step >= args.alignment_start_step

        def sharing(batch: Batch) -> bool:
            # The alignment terms read the real batch's own encoder states.
            return may_share and batch.decoder_attention_mask is None and not (is_aligning and batch.origin == REAL)

        def run(piece: Inputs) -> Tensor:
            # Processes may have unequal numbers of synthetic batches, so DDP averages only in the real one's pass.
            is_local = piece[BATCH_KEY].origin != REAL and hasattr(model, "no_sync")
            with cast(DistributedDataParallel, model).no_sync() if is_local else nullcontext():
                return backward(piece)

        def passes() -> Tensor:
            # With nothing of ours in play, even the dropout masks are the stock trainer's.
            is_stock = self._data.uses_stock_loader and not args.active_settings
            seed, self._running = StepSeed(args.seed, step, share.place), batches
            with nullcontext() if is_stock else seeded(self._stacks, seed, args.device, args.torch_compile):
                return torch.stack([run(piece) for piece in self._accumulator.pieces(batches, sharing)]).sum()

        return self._accumulator.add(model, passes, ends_step=self._accelerator.sync_gradients)

    def sampled_head(self, steps: Sequence[Step]) -> SampledHead | None:
        """Returns the head for `sampled_tokens`. It has the same rows however the micro-batch is split into passes."""
        head = steps[0].backbone.head
        if not self._args.sampled_tokens or not head.is_plain or head.soft_cap:
            return None
        # A subclass may have changed the labels of those that it passes on.
        batches = [*(inputs[BATCH_KEY] for inputs in self._running), *(step.batch for step in steps)]
        labels = [batch.labels[batch.labels != IGNORED_LABEL] for batch in batches]
        random = np.random.default_rng(astuple(steps[0].seed))
        return SampledHead(head, sampled_tokens(labels, len(head.weight), self._args.sampled_tokens, random))

    def record(self, term: Term, step: Step) -> None:
        """Notes a term's value for the log."""
        self._monitor.record(term.name, term.total.detach(), step.tokens if term.per == "token" else step.pairs)
        self._stages.note(term.name)

    def logs(self) -> dict[str, float]:
        """Returns what is logged beside the loss. Every process must call it."""
        logs = self._monitor.take_means() | {"seconds": self._trainer.stopwatch.times()["seconds"]}
        return logs | (self.synthetic.logs() if self.synthetic else {})

    def speeds(self, seconds: float) -> dict[str, float]:
        """Returns real rows and target tokens a second. The stock figure takes all batches to be of one size."""
        return {f"train_{name}_per_second": round(float(n) / max(seconds, 1e-9), 3) for name, n in self._work.items()}

    def _refuse_diverged(self) -> None:
        """Stops unless the present weights are fit to be saved. Every process must call it.

        A step's own loss says nothing of the weights that its update leaves, so they are tried on its batches.
        """
        trainer, step, first = self._trainer, self._trainer.state.global_step, self._first_loss
        state = (each for kept in trainer.optimizer.state.values() if isinstance(kept, dict) for each in kept.values())
        trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
        refuse_non_finite(chain(trained, state), step, self._accelerator if trainer.is_fsdp_enabled else None)
        vocabulary = getattr(self._data.model.get_output_embeddings(), "out_features", None)
        if first is None or not (self._last_step and vocabulary):
            return
        loss, guessing = self._cross_entropy(), math.log(vocabulary)
        if not loss <= max(_TIMES_GUESSING * guessing, _TIMES_FIRST * first):
            raise diverged(
                f"after step {step} the loss is {loss:.3g}, where it began at {first:.3g} and guessing gives "
                f"{guessing:.3g}"
            )

    @torch.no_grad()
    def _cross_entropy(self) -> float:
        """Returns the mean over the last step's real tokens, without dropout."""
        model, data = self._trainer.model, self._data

        def mean(inputs: Inputs) -> Tensor:
            step = step_of(model, inputs, data, backbone_of(data.model, family=data.family_if_any))
            return inside_wrapper(model, self._accelerator, step.cross_entropy).float() / inputs[BATCH_KEY].share.tokens

        # LayerDrop draws numbers even in eval mode.
        with evaluating(model), torch.random.fork_rng(devices=[]):
            loss = self._accumulator.fitting(lambda: sum(map(mean, self._accumulator.pieces(self._last_step))))
        sharding.reshard(model)
        return float(self._accelerator.reduce(loss, "sum"))

    def saving(self) -> AbstractContextManager[ZeroShotTrainingArguments]:
        """Surrounds the stock trainer's writing of a checkpoint, and gives it arguments. Every process must call it."""
        self._refuse_diverged()
        is_extra = self._monitor.is_extra_save
        return self.checkpoints.saving(self._trainer.state, self._accelerator, is_extra, self._save_parts)

    def _save_parts(self, checkpoint: Path) -> dict[str, object]:
        """Writes the parts' own files into a checkpoint, and returns the rest of their state."""
        state = self.synthetic.save(checkpoint) if self.synthetic else {}
        if self._first_loss is not None and math.isfinite(self._first_loss):
            state["first_loss"] = self._first_loss
        state |= {"have_run": self._stages.have_run, "rows_read": self._rows_read}
        return state | self._trainer.stopwatch.times()
