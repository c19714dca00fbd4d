"""Holds what lasts for one call of `train`, and runs its steps."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, TrainerState

from hf_zeroshot.data.sampling import BatchSize
from hf_zeroshot.losses.step import StepSeed
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Inputs
from hf_zeroshot.runtime.changes import changed, evaluating, kept_modes
from hf_zeroshot.runtime.devices import without_cudnn_attention
from hf_zeroshot.runtime.progress import progress_bar, surviving_lost_output
from hf_zeroshot.training import auto, sharding
from hf_zeroshot.training.callbacks.monitor import Monitor
from hf_zeroshot.training.checkpoints import Checkpoints
from hf_zeroshot.training.ema_teacher import snapshot
from hf_zeroshot.training.feeding.data_module import DataModule, without_peft
from hf_zeroshot.training.feeding.loaders import PlannedLoader
from hf_zeroshot.training.randomness import seeded
from hf_zeroshot.training.resuming.weights import load_weights
from hf_zeroshot.training.step.accumulation import GradientAccumulator
from hf_zeroshot.training.step.divergence import refuse_high_loss, refuse_non_finite
from hf_zeroshot.training.step.dropout import without_dropout
from hf_zeroshot.training.step.micro_batch import MicroBatch
from hf_zeroshot.training.synthetic_data import SyntheticData, WholeModel
from hf_zeroshot.training.throughput import Throughput, Workload
from hf_zeroshot.training_args import BUILT_IN_TERMS, ZeroShotTrainingArguments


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
