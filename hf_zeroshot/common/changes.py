"""Changes an object or a signal's handler for the length of a call, and leaves it as it was found."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


@contextmanager
def kept(target: object, *names: str) -> Iterator[None]:
    """Gives the instance's attributes their old values back after the block, and removes those that it lacked."""
    before = {name: value for name, value in vars(target).items() if name in names}
    try:
        yield
    finally:
        for name in names:
            vars(target).pop(name, None)
        vars(target).update(before)


@contextmanager
def changed(target: object, **attributes: object) -> Iterator[None]:
    """Sets attributes on the instance until the block ends."""
    with kept(target, *attributes):
        vars(target).update(attributes)
        yield


@contextmanager
def kept_modes(model: "nn.Module") -> Iterator[None]:
    """Puts each submodule back in its own mode after the block. `model.train(before)` would give all the same one."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, mode in modes:
            vars(module)["training"] = mode


@contextmanager
def evaluating(model: "nn.Module") -> Iterator[None]:
    """Keeps a model in eval mode until the block ends.

    It sets only the flags. `model.eval()` would also have transformers swap in kernels that have no backward pass.
    """
    training = [module for module in model.modules() if module.training]
    for module in training:
        vars(module)["training"] = False
    try:
        yield
    finally:
        for module in training:
            vars(module)["training"] = True


@contextmanager
def handling(number: int, handler: Callable[[int, object], None] | signal.Handlers) -> Iterator[None]:
    """Handles a signal until the block ends, unless someone else handles or ignores it."""
    with ExitStack() as restoring:
        is_free = signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
        if is_free and threading.current_thread() is threading.main_thread():
            restoring.callback(signal.signal, number, signal.signal(number, handler))
        yield
