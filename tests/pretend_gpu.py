"""A pretend CUDA GPU, which computes on the CPU and refuses what a real one refuses.

Every tensor is an ordinary one. Those "on the GPU" have a mark on their storage, and say that their device is
`cuda:0`, so the library takes its branches for CUDA. PyTorch's fake tensors hold no values, and could not get
through a fit, which decides by values what to feed and when to stop.

It shows where tensors are and when the host waits. It says nothing of CUDA's kernels, memory or speed.
A function that would be compiled takes the branches of a compiled one, in eager mode.

As a program, it runs the `abc-cct` command, with the GPU's benchmarks in miniature.
"""

import sys
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0}
# These take only a shape from their second tensor, or are how a module's parameters move.
MAY_MIX = {"expand_as", "view_as", "reshape_as", "data", "grad", "_has_compatible_shallow_copy_type"}
# The host needs values from the GPU for these: the result itself, or its shape.
WAITS = {"item", "tolist", "equal", "__bool__", "__float__", "__int__", "__index__", "__contains__"}
WAITS |= {"nonzero", "bincount", "unique", "masked_select"}
# These draw from the default generator of their device.
DRAWS = {"dropout", "dropout2d", "bernoulli", "bernoulli_", "rand", "rand_like", "randn", "randn_like"}


def tensors_in(*nested):
    return [each for each in tree_leaves(nested) if isinstance(each, Tensor) and each.layout == torch.strided]


def on_gpu(tensor):
    return getattr(tensor.untyped_storage(), "on_gpu", False)


def marked(result, given=()):
    """Put the tensors in `result` on the GPU, except for views of those `given`."""
    for tensor in tensors_in(result):
        if not any(tensor.untyped_storage() is each.untyped_storage() for each in given):
            tensor.untyped_storage().on_gpu = True
    return result


def mixed(name):
    return RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")


def grouped(*arguments, group=torch._C._group_tensors_by_device_and_dtype):
    """The optimizers ask C++ where their tensors are, which knows nothing of our mark."""
    return {(found[0][0][0].device, dtype): found for (_, dtype), found in group(*arguments).items()}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = torch.device(device).type == "cuda"
        return generator


class Autocast(torch.autocast):
    def __init__(self, device_type, *arguments, **options):
        super().__init__("cpu", *arguments, **options)


def compiled(function, **_):
    return patch("torch.compiler.is_compiling", lambda: True)(function)


class PretendGPU(TorchFunctionMode):
    """Sees each call to PyTorch. Within `__torch_function__`, tensors are the CPU's own again."""

    may_wait = True

    def __init__(self):
        super().__init__()
        self.generator = Generator("cuda")

    @contextmanager
    def drawing(self):
        """Let the CPU's default generator stand in for the GPU's."""
        with torch.random.fork_rng([]):
            torch.set_rng_state(self.generator.get_state())
            yield
            self.generator.set_state(torch.get_rng_state())

    def set_sync_debug_mode(self, mode):
        self.may_wait = mode != "error"

    def wait(self, name):
        if not self.may_wait:
            raise RuntimeError(f"{name}: called a synchronizing CUDA operation")

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = options or {}, function.__name__
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *arguments, **options)
        if name == "pin_memory":
            return arguments[0].clone()

        given = tensors_in(arguments[0] if name == "__deepcopy__" else arguments, options)
        there = [each for each in given if on_gpu(each)]
        if there and name in ANSWERS:
            return ANSWERS[name]
        if options.get("device") is not None or name.startswith("new_"):
            goes = torch.device(options.get("device") or (GPU if on_gpu(given[0]) else CPU)).type == "cuda"
            options = options | {"device": CPU} if goes else options
            if goes and name in ("tensor", "as_tensor", "new_tensor") and not there:
                self.wait(name)
            if name == "as_tensor" and given and goes != bool(there):
                arguments = (given[0].clone(), *arguments[1:])
        elif goes := bool(there):
            self.check(name, arguments, given)
        if (generator := options.get("generator")) and getattr(generator, "on_gpu", False) != goes:
            raise RuntimeError(f"{name}: the generator is on another device")
        with self.drawing() if goes and name in DRAWS else nullcontext():
            result = function(*arguments, **options)
        return marked(result, given) if goes else result

    def move(self, name, tensor, *arguments, **options):
        if name != "to":
            arguments = arguments if name == "type_as" else (name,)
        if arguments and isinstance(arguments[0], Tensor):
            arguments = (GPU if on_gpu(arguments[0]) else CPU, arguments[0].dtype, *arguments[1:])
        copy = options.pop("copy", False)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*arguments, **options)
        goes = on_gpu(tensor) if device is None else device.type == "cuda"
        if (crosses := goes != on_gpu(tensor)) and not non_blocking:
            self.wait(name)
        layout = layout or torch.preserve_format
        moved = tensor.to(CPU if goes else device, dtype, copy=copy or crosses, memory_format=layout)
        return marked(moved) if goes else moved

    def check(self, name, arguments, given):
        """Apply CUDA's rules to a call with a tensor on the GPU. A CPU scalar counts as a number."""
        strays = [each for each in given if not on_gpu(each) and each.ndim]
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in ("__getitem__", "__setitem__"):
            self.check_indexing(name, *arguments)
        elif name == "copy_":
            if strays:
                self.wait(name)
        elif name not in MAY_MIX:
            in_place = name.endswith("_") and not name.endswith("__")
            if strays or (in_place and not on_gpu(given[0])):
                raise mixed(name)
        if name in WAITS:
            self.wait(name)

    def check_indexing(self, name, tensor, index, values=None):
        """A GPU's tensor takes indices from either device, and a CPU's only from its own."""
        parts = index if isinstance(index, tuple) else (index,)
        indices = [torch.as_tensor(each) for each in parts if isinstance(each, list | np.ndarray | Tensor)]
        indices = [each for each in indices if each.ndim]
        crosses = isinstance(values, Tensor) and values.ndim and on_gpu(values) != on_gpu(tensor)
        if (crosses and indices) or (not on_gpu(tensor) and any(map(on_gpu, indices))):
            raise mixed(name)
        is_masked = values is None and any(each.dtype == torch.bool for each in indices)
        if crosses or is_masked or not all(map(on_gpu, indices)):
            self.wait(name)


@contextmanager
def pretend_gpu():
    """Give this thread one GPU of 80 GB within the `with` block."""
    gpu, arrived = PretendGPU(), SimpleNamespace(synchronize=lambda: None)
    replacements = {
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.get_device_capability": lambda device=None: (9, 0),
        "torch.cuda.mem_get_info": lambda device=None: (80e9, 80e9),
        "torch.cuda.current_stream": lambda device=None: SimpleNamespace(record_event=lambda: arrived),
        "torch.cuda.get_rng_state": lambda device=None: gpu.generator.get_state(),
        "torch.cuda.set_rng_state": lambda state, device=None: gpu.generator.set_state(state),
        "torch.cuda.set_sync_debug_mode": gpu.set_sync_debug_mode,
        "torch.cuda.amp.common.amp_definitely_not_available": lambda: False,
        "torch._C._group_tensors_by_device_and_dtype": grouped,
        "torch.compile": compiled,
        "torch.cuda.get_device_name": lambda: "a pretend GPU",
        "torch.cuda.synchronize": lambda: None,
        "torch.Generator": Generator,
        "torch.autocast": Autocast,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        with gpu:
            yield


if __name__ == "__main__":
    from abc_cct.cli import main
    from abc_cct.experiments import speed, timing

    speed._gpu_rows, timing.products = partial(speed._gpu_rows, small=True), partial(timing.products, side=64)
    with pretend_gpu():
        sys.exit(main(sys.argv[1:]))
