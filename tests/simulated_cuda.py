"""A CUDA card that is only bookkeeping, for finding misplaced tensors and counting the host's waits without a GPU.

Every tensor really stays on the CPU. A flag on its storage says that it is on the card, so views inherit it, and a
dispatch mode passes the flag on to results. `Card.install` patches torch for good: use a process of its own, and call
it before transformers is imported. It shows nothing about kernels, memory or NCCL.
"""

import os
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import wraps
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
CARD = torch.device("cuda", 0)
_PLAIN = torch._C.TensorBase
_BYTES = 40 * 10**9
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# The host needs their result, or its size.
_READING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten.masked_select.default}
_REBINDING = {aten.set_.source_Storage_storage_offset, aten._has_compatible_shallow_copy_type.default}
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_FROM_DATA = ("tensor", "as_tensor")
_FACTORIES = ("arange", "eye", "rand", "randint", "randn", "scalar_tensor", "empty", "full", "ones", "zeros")


def is_on_card(tensor):
    return getattr(tensor.untyped_storage(), "is_on_card", False)


def _placed(tensor, on_card):
    tensor.untyped_storage().is_on_card = on_card
    return tensor


def _names_card(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in _tensors_in(part)]


def _caller():
    """Names the package's line that is running, and the library's line below it."""
    library = ""
    for frame, line in traceback.walk_stack(None):
        folder, _, name = frame.f_code.co_filename.rpartition("/")
        if "/hf_zeroshot" in folder:
            return f"{name}:{line}{library}"
        if not library and ("/transformers" in folder or "/accelerate" in folder):
            library = f" in {name}:{line}"
    return library


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, to_card):
        context.to_card = to_card
        return _placed(tensor.clone(), to_card)

    @staticmethod
    def backward(context, gradient):
        return _placed(gradient.clone(), not context.to_card), None


class Card(TorchDispatchMode):
    """Counts `faults`, which a real card would raise, and `waits`, in which the host stalls, by the line at fault."""

    def __init__(self):
        super().__init__()
        self.has_bf16 = True
        self.faults, self.waits = Counter(), Counter()
        self.product_types = Counter()
        self._is_hidden = False

    @contextmanager
    def _hidden(self):
        """Lets torch's own code see plain CPU tensors."""
        before, self._is_hidden = self._is_hidden, True
        try:
            yield
        finally:
            self._is_hidden = before

    def _fault(self, what):
        # The CPU's attention kernel makes a mask of its own.
        if "sdpa_attention" not in (caller := _caller()):
            self.faults[f"{what} at {caller}"] += 1

    def _wait(self, what):
        self.waits[f"{what} at {_caller()}"] += 1

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = _tensors_in((args, kwargs))
        if not any(map(is_on_card, tensors)):
            return function(*args, **kwargs)
        if not self._is_hidden:
            self._check(function, args, kwargs, tensors)
        with self._hidden():
            if function in _PRODUCTS and len({tensor.dtype for tensor in tensors}) == 1:
                # A card sums in float32 too, and most processors take a hundred times as long in half precision.
                result = function(*(tensor.float() for tensor in args), **kwargs).to(args[0].dtype)
            else:
                result = function(*args, **kwargs)
        if not function._schema.is_mutable:
            for tensor in _tensors_in(result):
                _placed(tensor, True)
        return result

    def _check(self, function, args, kwargs, tensors):
        on_host = [tensor for tensor in tensors if not is_on_card(tensor)]
        if function in _READING or (function is aten.copy_.default and on_host):
            self._wait(function.__name__)
        elif function in _INDEXING:
            if not is_on_card(args[0]):
                self._fault("indexing a CPU tensor with the card's")
            elif any(not is_on_card(index) or index.dtype == torch.bool for index in _tensors_in(args[1])):
                self._wait("indexing")
        elif on_host and function not in _REBINDING:
            # A CPU tensor may stand in for a number, unless it is written to.
            is_written = function._schema.is_mutable and not is_on_card(tensors[0])
            if is_written or any(tensor.ndim for tensor in on_host):
                self._fault(f"{function} on two devices")
        if kwargs.get("generator") is not None:
            self._fault(f"{function} with the CPU's generator")
        if function.overloadpacket in (aten.mm, aten.addmm, aten.addmm_):
            self.product_types[str(tensors[0].dtype)] += 1

    def install(self):
        self._patch_tensors()
        self._patch_factories()
        self._patch_runtime()
        self.__enter__()

    def _patch_tensors(self):
        def to(tensor, *args, copy=False, **kwargs):
            if args and isinstance(args[0], Tensor):
                args = args[0].device, args[0].dtype, *args[1:]
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if tensor.is_meta or (device and device.type == "meta"):
                return _PLAIN.to(tensor, "meta", dtype or tensor.dtype)
            tensor = _PLAIN.to(tensor, dtype or tensor.dtype, copy=copy)
            if device is None or _names_card(device) == is_on_card(tensor):
                return tensor
            if not non_blocking:
                self._wait(f"a blocking copy to {device.type}")
            return _Transfer.apply(tensor, _names_card(device))

        def tolist(tensor):
            if is_on_card(tensor):
                self._wait("tolist")
            with torch._C._DisableTorchDispatch():
                return _PLAIN.tolist(tensor)

        def only_on_host(name, method):
            def checked(tensor, *args, **kwargs):
                if is_on_card(tensor) and not kwargs.get("force"):
                    self._fault(f"{name} of the card's tensor")
                return method(tensor, *args, **kwargs)

            return checked

        def deepcopy(tensor, memo, copied=Tensor.__deepcopy__):
            with self._hidden():
                return _placed(copied(tensor, memo), is_on_card(tensor))

        Tensor.is_cuda = property(lambda tensor: not self._is_hidden and is_on_card(tensor))
        Tensor.device = property(lambda tensor: CARD if tensor.is_cuda else _PLAIN.device.__get__(tensor))
        Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
        Tensor.to, Tensor.tolist, Tensor.__deepcopy__ = to, tolist, deepcopy
        Tensor.cpu = lambda tensor: to(tensor, "cpu")
        Tensor.cuda = lambda tensor: to(tensor, CARD)
        Tensor.numpy = only_on_host("numpy", _PLAIN.numpy)
        Tensor.pin_memory = only_on_host("pin_memory", lambda tensor, *_: tensor)
        Tensor.new_tensor = lambda like, data, **kwargs: torch.tensor(
            data, **{"dtype": like.dtype, "device": like.device, **kwargs}
        )

    def _patch_factories(self):
        def placing(factory):
            @wraps(factory)
            def make(*args, **kwargs):
                device = kwargs.get("device")
                if device is None or torch.device(device).type == "meta":
                    return factory(*args, **kwargs)
                if factory.__name__ == "as_tensor" and isinstance(args[0], Tensor):
                    return args[0].to(device=device, dtype=kwargs.get("dtype"))
                if _names_card(device) and factory.__name__ in _FROM_DATA:
                    self._wait("a tensor from the host's data")
                if _names_card(device) and kwargs.get("generator") is not None:
                    self._fault(f"{factory.__name__} with the CPU's generator")
                return _placed(factory(*args, **kwargs | {"device": "cpu"}), _names_card(device))

            return make

        def load(*args, map_location=None, loaded=torch.load, **kwargs):
            to_card = isinstance(map_location, str | torch.device) and _names_card(map_location)
            result = loaded(*args, map_location="cpu" if to_card else map_location, **kwargs)
            for tensor in _tensors_in(result):
                _placed(tensor, to_card)
            return result

        def grouped(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
            groups = group(lists, with_indices)
            return {(members[0][0][0].device, dtype): members for (_, dtype), members in groups.items()}

        torch._C._group_tensors_by_device_and_dtype = grouped
        # `with torch.device(...)` lists the factories once, and must find the real ones.
        _device_constructors()
        for name in (*_FROM_DATA, *_FACTORIES, "empty_like", "full_like", "ones_like", "zeros_like"):
            setattr(torch, name, placing(getattr(torch, name)))
        torch.load = load

    def _patch_runtime(self):
        def answer(target, **values):
            for name, value in values.items():
                setattr(target, name, lambda *_, value=value, **__: value)

        def on_cpu(function, position=0):
            """Has autocast treat the card as the CPU that it is."""

            def redirected(*args, **kwargs):
                device_type = kwargs.pop("device_type", args[position] if len(args) > position else "cuda")
                device_type = "cpu" if device_type == "cuda" else device_type
                return function(*args[:position], device_type, *args[position + 1 :], **kwargs)

            return redirected

        # transformers would fetch a real card's kernels from the Hub.
        os.environ.update(USE_HUB_KERNELS="0", HF_HUB_OFFLINE="1")
        cuda = torch.cuda
        answer(cuda, is_available=True, device_count=1, current_device=0, get_device_name="a simulated card")
        answer(cuda, set_device=None, empty_cache=None, synchronize=None, is_current_stream_capturing=False)
        answer(cuda, mem_get_info=(_BYTES, _BYTES), get_per_process_memory_fraction=1.0)
        answer(cuda, memory_reserved=0, memory_allocated=0, max_memory_reserved=0)
        answer(cuda.random, get_rng_state=torch.zeros(1), get_rng_state_all=[])
        answer(cuda.random, set_rng_state=None, set_rng_state_all=None)
        answer(cuda.amp.common, amp_definitely_not_available=False)
        answer(torch.accelerator, is_available=True, current_accelerator=torch.device("cuda"))
        answer(torch.accelerator, current_stream=SimpleNamespace(is_capturing=lambda: False))
        cuda.get_device_capability = lambda device=None: (8, 0) if self.has_bf16 else (7, 5)
        cuda.is_bf16_supported = lambda including_emulation=True: self.has_bf16 or including_emulation
        torch.autocast.__init__ = on_cpu(torch.autocast.__init__, position=1)
        torch.is_autocast_enabled = on_cpu(torch.is_autocast_enabled)
        torch.get_autocast_dtype = on_cpu(torch.get_autocast_dtype)
