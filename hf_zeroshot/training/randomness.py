"""Randomness that depends only on the seed, the step and a micro-batch's place in the global batch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hf_zeroshot.losses.step import StepSeed
from hf_zeroshot.runtime.changes import changed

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
