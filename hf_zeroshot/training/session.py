"""Holds what lasts for one call of `train`, and runs its steps."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import fields, replace
from functools import partial
from itertools import chain, compress, count, pairwise
from pathlib import Path
from typing import cast

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel, TrainerState

from hf_zeroshot.common.changes import changed, evaluating, kept_modes
from hf_zeroshot.common.devices import release_memory, without_cudnn_attention
from hf_zeroshot.common.errors import RunError, is_out_of_memory
from hf_zeroshot.common.progress import progress_bar, surviving_lost_output
from hf_zeroshot.data.batches import BatchSize
from hf_zeroshot.losses.objective import StepSeed
from hf_zeroshot.models.backbones import IGNORED_LABEL, backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Batch, Inputs
from hf_zeroshot.training import auto, sharding
from hf_zeroshot.training.auto import without_dropout
from hf_zeroshot.training.batches import DataModule, PlannedLoader, without_peft
from hf_zeroshot.training.callbacks import Monitor, Throughput, Workload
from hf_zeroshot.training.checkpoints import Checkpoints, load_weights, refuse_high_loss, refuse_non_finite
from hf_zeroshot.training.micro_batch import MicroBatch
from hf_zeroshot.training.synthetic_data import SyntheticData, WholeModel, snapshot
from hf_zeroshot.training_args import BUILT_IN_TERMS, ZeroShotTrainingArguments

logger = logging.getLogger(__name__)


# Randomness that depends only on the seed, the step and a micro-batch's place in the global batch.

_LEVELS = 2**16
_CHECKPOINT = "_gradient_checkpointing_func"


def _mixed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])


@contextmanager
def seeded(stacks: Iterable[nn.Module], seed: StepSeed, device: torch.device, is_compiled: bool) -> Iterator[None]:
    """Seeds LayerDrop and dropout for one micro-batch.

    LayerDrop draws on the CPU's generator, which is seeded by the step alone, so every process drops the same layers,
    as FSDP needs. Dropout must differ between micro-batches, so it draws elsewhere.
    """
    by_step, by_place = _mixed(seed.seed, seed.step), _mixed(seed.seed, seed.step, seed.place)
    with ExitStack() as hooks:
        if device.type != "cpu":
            torch.manual_seed(by_place)
        torch.default_generator.manual_seed(by_place if device.type == "cpu" and is_compiled else by_step)
        if device.type == "cpu" and not is_compiled:
            dropout = _FastDropout(seed.place)
            for stack in stacks:
                hooks.enter_context(stack.register_forward_pre_hook(dropout.open))
                hooks.enter_context(stack.register_forward_hook(dropout.close, always_call=True))
                # A checkpointed layer runs again in the backward pass, past all hooks, and must draw the same masks.
                for layer in stack.modules():
                    if checkpoint := vars(layer).get(_CHECKPOINT):
                        hooks.enter_context(changed(layer, **{_CHECKPOINT: partial(dropout.replayable, checkpoint)}))
        yield


class _FastDropout(TorchFunctionMode):
    """Draws dropout's masks on a CPU from 16 raw bits a value. Torch would draw them on LayerDrop's generator.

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
        return (self._dropout if func is functional.dropout else func)(*args, **kwargs or {})

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        dropped = round(p * _LEVELS)
        if not training or inplace or not 0 < dropped < _LEVELS or input.device.type != "cpu":
            return functional.dropout(input, p, training, inplace)
        # Seeded from torch's generator, so that gradient checkpointing replays the same mask.
        bits = np.random.SFC64([int(torch.randint(2**62, ())), self._place]).random_raw((input.numel() + 3) // 4)
        kept = bits.view(np.uint16)[: input.numel()] >= dropped
        mask = torch.from_numpy(kept * np.float32(_LEVELS / (_LEVELS - dropped)))
        return (input * mask.view(input.shape)).to(input.dtype)


# Adds up a step's gradient, in smaller pieces when memory runs out, and averages it over the processes.

Passes = Callable[[nn.Module], Tensor]


class GradientAccumulator:
    """Runs the micro-batches of each step in turn.

    A backward pass that fails leaves part of its gradient behind. So when memory runs out, the step's gradient is
    cleared and all its micro-batches so far run again, cut into pieces of half the size. Each piece's loss is divided
    by the whole step's tokens, so the gradient is the same.

    Under DDP the passes bypass the wrapper, and the gradients are averaged once, after the step's last micro-batch.
    Processes then don't talk during a pass, so one can repeat its work while the others wait.

    Args:
        device: Where it trains.
        can_repeat: False where processes talk during a pass anyway, as under FSDP.
        on_repeat: Forgets whatever else the step's passes have recorded.
    """

    def __init__(self, device: torch.device, can_repeat: bool, on_repeat: Callable[[], None]) -> None:
        self._device, self._can_repeat, self._on_repeat = device, can_repeat, on_repeat
        self._step: list[Passes] = []
        self._most_tokens = math.inf
        self._piece_rows = self._piece_tokens = 0
        self._unfitting_tokens = 0  # of a single row that ran out of memory

    def pieces(self, inputs: Inputs) -> Iterator[Inputs]:
        """Yields a micro-batch whole, or in pieces smaller than any that has run out of memory."""
        batch = inputs[BATCH_KEY]
        row_tokens = batch.input_ids.size(1) + batch.labels.size(1)
        parts = math.ceil(batch.rows / max(1, int(min(batch.rows, self._most_tokens / row_tokens))))
        for start, end in pairwise(batch.rows * number // parts for number in range(parts + 1)):
            self._piece_rows, self._piece_tokens = end - start, (end - start) * row_tokens
            yield inputs if parts == 1 else _rows_of(inputs, slice(start, end))

    def fitting(self, work: Callable[[], Tensor | int]) -> Tensor | int | None:
        """Repeats work on ever smaller `pieces` until it fits. Returns None if a single row does not."""
        while not self._unfitting_tokens:
            try:
                return work()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._shrink()
            # Only now has the error let go of the failed pass's tensors.
            release_memory(self._device)
        return None

    def add(self, wrapped: nn.Module, passes: Passes, ends_step: bool) -> Tensor:
        """Runs one micro-batch, and returns its loss. Every process must call it.

        Args:
            wrapped: The model as the stock loop has wrapped it.
            passes: Runs the forward and backward passes of each of `pieces`, on the model that it is given.
            ends_step: Whether this is the step's last micro-batch.
        """
        ddp = getattr(wrapped, "_orig_mod", wrapped)
        ddp = ddp if isinstance(ddp, DistributedDataParallel) else None
        model, attempts = ddp.module if ddp else wrapped, count()
        self._step.append(passes)

        def attempt() -> Tensor:
            if next(attempts):
                model.zero_grad()
                self._on_repeat()
                for earlier in self._step[:-1]:
                    earlier(model)
            return passes(model)

        loss = self.fitting(attempt)
        if ends_step:
            self._step = []
            self._refuse_unfitting(self._average_gradients(ddp) if ddp else self._unfitting_tokens)
        return torch.as_tensor(0.0 if loss is None else loss, device=self._device)

    def _shrink(self) -> None:
        if not self._can_repeat:
            raise RunError(
                "Out of memory. Under FSDP, or with cl_weight in several processes, one process can't split a batch "
                "by itself. Halve max_tokens_per_batch, and double gradient_accumulation_steps."
            )
        if self._piece_rows <= 1:
            self._unfitting_tokens = max(1, self._piece_tokens)
            return
        if self._most_tokens == math.inf:
            logger.warning("Out of memory, so micro-batches are now split. It is slower, with the same gradient.")
        self._most_tokens = self._piece_tokens // self._piece_rows * math.ceil(self._piece_rows / 2)

    def _refuse_unfitting(self, tokens: int) -> None:
        if tokens:
            raise RunError(
                f"Out of memory for a single sentence pair, padded to {tokens} tokens. "
                "Set activation_checkpointing, train with LoRA (model.lora), drop long pairs "
                "(data.filters.max_tokens), or use a smaller model."
            )

    def _average_gradients(self, ddp: DistributedDataParallel) -> int:
        """Returns the length of a row that did not fit in some process, or else 0."""
        weights = [weight for weight in ddp.module.parameters() if weight.requires_grad]
        # LayerDrop may leave a weight without a gradient in some processes, or in all.
        flags = torch.tensor([self._unfitting_tokens, *(w.grad is not None for w in weights)], device=self._device)
        distributed.all_reduce(flags, distributed.ReduceOp.MAX, ddp.process_group)
        unfitting, *is_used = flags.tolist()
        requests = []
        for weight in () if unfitting else compress(weights, is_used):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad.div_(distributed.get_world_size(ddp.process_group))
            requests.append(distributed.all_reduce(weight.grad, group=ddp.process_group, async_op=True))
        for request in requests:
            request.wait()
        return unfitting


def _rows_of(inputs: Inputs, rows: slice) -> Inputs:
    batch: Batch = inputs[BATCH_KEY]

    def cut(value: object) -> object:
        has_rows = value.ndim > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
        return cast(Sequence, value)[rows] if has_rows and len(cast(Sequence, value)) == batch.rows else value

    parts: Inputs = {field.name: cut(getattr(batch, field.name)) for field in fields(batch)}
    parts["label_positions"] = (parts["labels"].flatten() != IGNORED_LABEL).nonzero()[:, 0]
    return {name: cut(value) for name, value in inputs.items()} | {BATCH_KEY: replace(batch, **parts)}


class Session:
    """Starts a run's parts, feeds each step its real and synthetic batches, and tests the weights that they leave.

    Args:
        args: The trainer's.
        resume: What `train` was given as `resume_from_checkpoint`.
        accelerator: The trainer's.
        monitor: Gets the values of the terms.
        throughput: Gets the work that is done.
        whole_model: Lends the model without its shards.
    """

    def __init__(
        self,
        args: ZeroShotTrainingArguments,
        resume: str | bool | None,
        accelerator: Accelerator,
        monitor: Monitor,
        throughput: Throughput,
        whole_model: WholeModel,
    ) -> None:
        self.checkpoints = Checkpoints(args, resume)
        self.synthetic: SyntheticData | None = None
        self._args, self._accelerator, self._whole_model = args, accelerator, whole_model
        self._monitor, self._throughput = monitor, throughput
        self._is_sharded = getattr(accelerator.state, "fsdp_plugin", None) is not None
        self._starting_model: PreTrainedModel | None = None
        self._last_step: list[Inputs] = []
        self._first_loss = self.checkpoints.saved.get("first_loss")
        self._cleanup = ExitStack()

    @contextmanager
    def running(self, new_model: Callable[[], nn.Module] | None, not_retained: Sequence[int]) -> Iterator[None]:
        """Surrounds the stock loop.

        Args:
            new_model: Makes the model, where the trainer has a `model_init`.
            not_retained: The tokens that the teacher of the retained languages may not write.
        """
        if self._args.retain:
            # Before a checkpoint's weights replace those of the start.
            with nullcontext(without_peft(new_model())) if new_model else self._whole_model() as start:
                self._starting_model = copy.deepcopy(start).eval() if self._is_sharded else snapshot(start)
            generation = self._starting_model.generation_config
            generation.suppress_tokens = [*(generation.suppress_tokens or ()), *not_retained] or None
        # With a limit, the stock trainer ends by deleting whatever is named like a checkpoint.
        unlimited = changed(self._args, save_total_limit=None)
        with self._cleanup, surviving_lost_output(), without_cudnn_attention(), unlimited, self._monitor.watching():
            yield

    def begin(
        self, data: DataModule, size: BatchSize, loader: object, steps: int, steps_per_epoch: int, validation_rows: int
    ) -> None:
        """Starts the parts that need the final model and the run's length."""
        args, model, self._data = self._args, data.model, data
        rows = loader.rows_per_batch if isinstance(loader, PlannedLoader) else size.rows
        data.restore(self.checkpoints.saved.get("rows_read", ()))
        if args.uses_synthetic_data:
            with self._whole_model() as whole:
                args = auto.with_dependent(args, whole, data, steps)
            self.synthetic = SyntheticData(data.corpus, args, steps, size, rows, self.checkpoints, self._starting_model)
            self.synthetic.record_marks(model)
        if args.disable_dropout:
            self._cleanup.enter_context(without_dropout(model))
        self._cleanup.enter_context(kept_modes(model))
        # A model that is in eval mode as a whole was only loaded so.
        self._kept_in_eval = [part for part in model.modules() if model.training and not part.training]
        # The contrastive term gathers its negatives from every process.
        can_repeat = args.world_size == 1 or not (self._is_sharded or args.cl_weight)
        self._accumulator = GradientAccumulator(args.device, can_repeat, self._monitor.forget_step)
        self._monitor.begin([*BUILT_IN_TERMS, *(args.extra_losses or ())])
        rows_per_step = rows * args.gradient_accumulation_steps * args.world_size
        workload = Workload(args, steps, rows_per_step, steps_per_epoch, validation_rows)
        self._throughput.begin(workload, self.checkpoints.saved.get("seconds", 0.0))

    def prepare_step(self, model: nn.Module, micro_batches: Sequence[Inputs], step: int) -> list[Inputs]:
        """Renews the synthetic pairs that are due, and readies the real micro-batches. Every process must call it."""
        if self.synthetic:
            self.synthetic.prepare(step, self._data.model, self._whole_model, self._generating)
        self._last_step = self._data.prepare_step(micro_batches, self._accelerator)
        self._throughput.count(self._last_step[0][BATCH_KEY].share)
        if self._first_loss is None:
            self._first_loss = self._cross_entropy(model)
        return self._last_step

    @contextmanager
    def _generating(self) -> Iterator[None]:
        bar = progress_bar("Generating synthetic pairs", shown=not self._args.disable_tqdm)
        with self._throughput.timing("generating"), self._accelerator.autocast(), bar:
            yield

    def accumulate(
        self, model: nn.Module, inputs: Inputs, step: int, backward: Callable[[nn.Module, Inputs], Tensor]
    ) -> Tensor:
        """Adds the gradient of a real micro-batch and of the synthetic ones that go with it, and returns their loss."""
        args, share = self._args, inputs[BATCH_KEY].share
        synthetic = self.synthetic.batches(step, share.place) if self.synthetic else []
        stacks = backbone_of(self._data.model).stacks() if self._data.has_known_passes else ()

        def passes(bare: nn.Module) -> Tensor:
            batches = chain((replace(batch, share=share).to(args.device).as_inputs() for batch in synthetic), [inputs])
            with ExitStack() as randomness:
                # With nothing of ours in play, even the dropout masks are the stock trainer's.
                if args.active_settings or not self._data.uses_stock_loader:
                    seed = StepSeed(args.seed, step, share.place)
                    randomness.enter_context(seeded(stacks, seed, args.device, args.torch_compile))
                pieces = chain.from_iterable(map(self._accumulator.pieces, batches))
                return torch.stack([backward(bare, piece) for piece in pieces]).sum()

        return self._accumulator.add(model, passes, ends_step=self._accelerator.sync_gradients)

    def restore_eval_modes(self) -> None:
        """Puts back the submodules that the user had in eval mode. The stock loop sets all to train at each step."""
        for part in self._kept_in_eval:
            part.eval()

    def logs(self) -> dict[str, float]:
        """Returns what is logged beside the loss. Every process must call it."""
        logs = self._monitor.take_means() | {"seconds": round(self._throughput.seconds, 1)}
        return logs | (self.synthetic.logs() if self.synthetic else {})

    def finish(self, model: nn.Module, optimizer: Optimizer, step: int) -> None:
        """Averages the last checkpoints if that is asked for, and tests the final weights."""
        if averaged := list(filter(Path.is_dir, self.checkpoints.to_average())):
            load_weights(model, averaged)
        self.refuse_diverged(model, optimizer, step)

    def refuse_diverged(self, model: nn.Module, optimizer: Optimizer, step: int) -> None:
        """Stops unless the present weights are fit to be saved. Every process must call it.

        A step's own loss says nothing of the weights that its update leaves, so they are tried on its batches.
        """
        state = (value for values in optimizer.state.values() if isinstance(values, dict) for value in values.values())
        trained = (weight for weight in model.parameters() if weight.requires_grad)
        refuse_non_finite(chain(trained, state), step, self._accelerator if self._is_sharded else None)
        vocabulary = getattr(self._data.model.config.get_text_config(decoder=True), "vocab_size", None)
        if self._last_step and vocabulary and self._first_loss is not None:
            refuse_high_loss(self._cross_entropy(model), self._first_loss, vocabulary, step)

    @torch.no_grad()
    def _cross_entropy(self, model: nn.Module) -> float:
        """Returns the mean over the last step's real tokens, without dropout."""

        def total(inputs: Inputs) -> Tensor:
            batch = MicroBatch(model, inputs, self._data, self._accelerator)
            return batch.loss([batch.cross_entropy()], inputs[BATCH_KEY].share)[0].float()

        # LayerDrop draws numbers even in eval mode.
        with evaluating(model), torch.random.fork_rng(devices=[]):
            pieces = self._accumulator.pieces
            loss = self._accumulator.fitting(
                lambda: sum(total(p) for inputs in self._last_step for p in pieces(inputs))
            )
        sharding.reshard(model)
        loss = torch.as_tensor(0.0 if loss is None else loss, device=self._args.device)
        return float(self._accelerator.reduce(loss, "sum"))

    def save_checkpoint(self, stock_save: Callable[[ZeroShotTrainingArguments], None], state: TrainerState) -> None:
        """Writes a checkpoint with the state of the run's parts. Every process must call it."""
        self.checkpoints.save(stock_save, self._save_parts, state, self._accelerator, self._monitor.is_extra_save)

    def _save_parts(self, checkpoint: Path) -> dict[str, object]:
        """Writes the parts' own files into a checkpoint, and returns the rest of their state."""
        state = self.synthetic.save(checkpoint) if self.synthetic else {}
        if self._first_loss is not None and math.isfinite(self._first_loss):
            state["first_loss"] = self._first_loss
        return {**state, "seconds": self._throughput.seconds, "rows_read": self._data.rows_read}
