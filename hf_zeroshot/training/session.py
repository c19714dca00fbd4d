"""Holds what lasts for one call of `train`, and runs its steps."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel

from hf_zeroshot.losses.step import StepSeed
from hf_zeroshot.models.backbone import backbone_of
from hf_zeroshot.models.batch import BATCH_KEY, Inputs
from hf_zeroshot.runtime.changes import evaluating
from hf_zeroshot.runtime.progress import progress_bar
from hf_zeroshot.training import sharding
from hf_zeroshot.training.callbacks.monitor import Monitor
from hf_zeroshot.training.checkpoints import SavedState
from hf_zeroshot.training.feeding.data_module import DataModule
from hf_zeroshot.training.randomness import seeded
from hf_zeroshot.training.step.accumulation import GradientAccumulator
from hf_zeroshot.training.step.divergence import refuse_high_loss, refuse_non_finite
from hf_zeroshot.training.step.micro_batch import MicroBatch
from hf_zeroshot.training.synthetic_data import SyntheticData
from hf_zeroshot.training.throughput import Throughput
from hf_zeroshot.training_args import ZeroShotTrainingArguments


class Session:
    """Feeds each step its real and synthetic batches, and tests the weights that the steps leave.

    Args:
        args: The trainer's.
        data: The training data, and the bare model.
        accelerator: The trainer's.
        monitor: Gets the values of the terms.
        throughput: Gets the work that is done.
        synthetic: The pools of synthetic pairs, if the run has any.
        saved: The state of the checkpoint that the run starts from.
    """

    def __init__(
        self,
        args: ZeroShotTrainingArguments,
        data: DataModule,
        accelerator: Accelerator,
        monitor: Monitor,
        throughput: Throughput,
        synthetic: SyntheticData | None,
        saved: SavedState,
    ) -> None:
        self._args, self._data, self._accelerator = args, data, accelerator
        self._monitor, self._throughput, self.synthetic = monitor, throughput, synthetic
        self._is_sharded = getattr(accelerator.state, "fsdp_plugin", None) is not None
        # The contrastive term gathers its negatives from every process.
        can_repeat = args.world_size == 1 or not (self._is_sharded or args.cl_weight)
        self._accumulator = GradientAccumulator(args.device, can_repeat, monitor.forget_step)
        # A model that is in eval mode as a whole was only loaded so.
        self._kept_in_eval = [part for part in data.model.modules() if data.model.training and not part.training]
        self._last_step: list[Inputs] = []
        self._first_loss = saved.get("first_loss")
        data.restore(saved.get("rows_read", ()))

    def prepare_step(
        self,
        model: nn.Module,
        micro_batches: Sequence[Inputs],
        step: int,
        whole_model: Callable[[], AbstractContextManager[PreTrainedModel]],
    ) -> list[Inputs]:
        """Renews the synthetic pairs that are due, and readies the real micro-batches. Every process must call it."""
        if self.synthetic:
            self.synthetic.prepare(step, self._data.model, whole_model, self._generating)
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
            return batch.loss([batch.cross_entropy()], batch.batch.share)[0].float()

        # LayerDrop draws numbers even in eval mode.
        with evaluating(model), torch.random.fork_rng(devices=[]):
            pieces = self._accumulator.pieces
            loss = self._accumulator.fitting(
                lambda: sum(total(p) for inputs in self._last_step for p in pieces(inputs))
            )
        sharding.reshard(model)
        loss = torch.as_tensor(0.0 if loss is None else loss, device=self._args.device)
        return float(self._accelerator.reduce(loss, "sum"))

    def save(self, checkpoint: Path) -> SavedState:
        """Writes the parts' own files into a checkpoint, and returns the rest of their state."""
        state = self.synthetic.save(checkpoint) if self.synthetic else SavedState()
        if self._first_loss is not None and math.isfinite(self._first_loss):
            state["first_loss"] = self._first_loss
        return {**state, "seconds": self._throughput.seconds, "rows_read": self._data.rows_read}
