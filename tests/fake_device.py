"""A fake device that computes on the CPU but enforces a GPU's restrictions, to detect device bugs without a GPU.

Mixing its tensors with CPU tensors raises an error, as does passing one to numpy. It counts host synchronizations.
Importing this module registers the backend for the whole process, so tests import it in a subprocess.
"""

import inspect
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

import cutaway

FUNCTION_MODE_FILES = ("kernels.py", "interceptor.py", "frozen_scale.py")  # they forward the calls of other code
PACKAGE_DIRECTORY = str(Path(cutaway.__file__).parent)
aten = torch.ops.aten
MIXED_DEVICE_OPS = (aten.copy_, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
HOST_SYNC_OPS = (aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select)  # these block on a GPU
host_sync_counts = Counter()  # by the innermost "file:line" of cutaway in the call stack
matmul_counts = Counter()  # matrix products, by the dtype and the shape of their last operand
unsupported_dtypes = set()  # add float64 to emulate MPS


class FakeBackend(_DummyBackendModule):
    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


_setup_privateuseone_for_python_backend("fake", FakeBackend())
FAKE_DEVICE = torch.device("fake", 0)


def record_host_sync():
    for frame, line_number in traceback.walk_stack(inspect.currentframe()):
        filename = frame.f_code.co_filename
        if filename.startswith(PACKAGE_DIRECTORY) and not filename.endswith(FUNCTION_MODE_FILES):
            host_sync_counts[f"{filename.rpartition('/cutaway/')[2]}:{line_number}"] += 1
            return


def map_leaves(function, tree):
    """Applies `function` to the leaves of nested lists, tuples and dicts. Faster than torch's pytree functions."""
    if isinstance(tree, (list, tuple)):
        return type(tree)([map_leaves(function, item) for item in tree])
    if isinstance(tree, dict):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return function(tree)


def list_tensors(tree):
    """Returns the tensors in nested lists, tuples and dicts, in order."""
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, (list, tuple)):
        return [tensor for item in tree for tensor in list_tensors(item)]
    return [tree] if isinstance(tree, torch.Tensor) else []


class FakeDeviceTensor(torch.Tensor):
    """Keeps its CPU storage as an attribute of its wrapper storage, so that views and `.data` alias as usual."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=FAKE_DEVICE
        )
        tensor.untyped_storage().values = values.untyped_storage()
        return tensor

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"FakeDeviceTensor({unwrap_to_host(self)})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self))
        return copy

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch_on_host(function, *args, **kwargs or {})


def unwrap_to_host(value):
    if isinstance(value, FakeDeviceTensor):
        storage = value.untyped_storage().values
        return torch.empty(0, dtype=value.dtype).set_(storage, value.storage_offset(), value.shape, value.stride())
    return torch.device("cpu") if isinstance(value, torch.device) else value


def dispatch_on_host(function, *args, **kwargs):
    operator = function.overloadpacket
    tensors = list_tensors((args, kwargs))
    host_tensors = [tensor for tensor in tensors if not isinstance(tensor, FakeDeviceTensor) and tensor.ndim]
    indexes_host = operator in MIXED_DEVICE_OPS[1:] and not isinstance(args[0], FakeDeviceTensor)
    assigns_host_values = operator in MIXED_DEVICE_OPS[2:] and any(args[2] is tensor for tensor in host_tensors)
    if (
        (host_tensors and operator not in MIXED_DEVICE_OPS and "device" not in kwargs)
        or indexes_host
        or assigns_host_values
    ):
        raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"A CPU generator cannot sample on the device in {function}")
    moves_to_host = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    indexes_by_mask = operator is aten.index and any(tensor.dtype == torch.bool for tensor in tensors[1:])
    copies_to_host = operator is aten.copy_ and not isinstance(args[0], FakeDeviceTensor)
    if moves_to_host or copies_to_host or indexes_by_mask or operator in HOST_SYNC_OPS:
        record_host_sync()
    output = function(*map_leaves(unwrap_to_host, args), **map_leaves(unwrap_to_host, kwargs))
    if moves_to_host or copies_to_host:
        return output
    if any(tensor.dtype in unsupported_dtypes for tensor in list_tensors(output)):
        raise TypeError(f"The device does not support the result dtype of {function}")
    if operator in (aten.mm, aten.addmm):
        matmul_counts[tensors[-1].dtype, tuple(tensors[-1].shape)] += 1
    output = map_leaves(lambda value: FakeDeviceTensor(value) if isinstance(value, torch.Tensor) else value, output)
    return return_and_correct_aliasing(function, args, kwargs, output) if tensors else output


fallback_library = torch.library.Library("_", "IMPL")
fallback_library.fallback(dispatch_on_host, "PrivateUse1")
factory_library = torch.library.Library("aten", "IMPL")
for name in ("arange", "arange.start", "arange.start_step", "eye", "eye.m", "linspace", "randperm"):
    packet, _, overload = name.partition(".")
    function = getattr(getattr(aten, packet), overload or "default")
    factory_library.impl(
        name, lambda *args, _function=function, **kwargs: dispatch_on_host(_function, *args, **kwargs), "PrivateUse1"
    )
factory_library.impl(
    "_copy_from",
    lambda source, target, non_blocking=False: dispatch_on_host(aten.copy_.default, target, source),
    "PrivateUse1",
)
