"""A device that computes on the CPU, but keeps a GPU's rules, so that any machine can test them.

It refuses tensors from two devices in one operation, and notes each operation that would make the
host wait. It says nothing of CUDA's kernels or speed. Importing it changes torch for the process.
"""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("mock")
torch.mock.get_amp_supported_dtype = lambda: [torch.bfloat16]
torch.__future__.set_swap_module_params_on_conversion(True)

DEVICE, aten = torch.device("mock:0"), torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

waits = []
"""For each wait, the operation and the line that asked for it."""


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        made = cls._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        made.held = held
        return made

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self):
        return f"OnDevice({self.held})"

    def __format__(self, form):
        return format(self.cpu(), form)

    def tolist(self):
        return self.cpu().tolist()


def _run(operation, arguments, options):
    tensors = [x for x in pytree.tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)]
    there = [x for x in tensors if isinstance(x, OnDevice)]
    ends_there = options["device"].type == "mock" if options.get("device") else bool(there)
    if not there and not ends_there:
        return operation(*arguments, **options)
    here = [x for x in tensors if not isinstance(x, OnDevice)]
    if ends_there and options.get("dtype") == torch.float64:
        raise TypeError(f"{operation} asks for float64, which MPS lacks")
    if _waits(operation, arguments, options, here, ends_there):
        ours = [f for f in traceback.extract_stack() if "sfda_" in f.filename]
        waits.append(f"{operation} at {ours[-1].filename}:{ours[-1].lineno}" if ours else operation)

    options = options | ({"device": torch.device("cpu")} if options.get("device") else {})
    plain, plain_options = pytree.tree_map_only(OnDevice, lambda x: x.held, (arguments, options))
    result = operation(*plain, **plain_options)
    given = {id(x): x for x in here} | {id(x.held): x for x in there}

    def placed(value):
        if operation._schema.is_mutable and id(value) in given:
            return given[id(value)]
        return OnDevice(value) if ends_there else value

    return pytree.tree_map_only(torch.Tensor, placed, result)


def _waits(operation, arguments, options, here, ends_there):
    """Whether a GPU would hold the host up. Raises where it would refuse the tensors."""
    family = operation.overloadpacket
    if family in (aten._to_copy, aten.copy_):
        blocking = not (options.get("non_blocking") or arguments[2:] == (True,))
        return not ends_there or (blocking and any(x.ndim for x in here))
    if family in INDEXING and isinstance(arguments[0], OnDevice):
        indices = [x for x in arguments[1] if x is not None]
        here = [x for x in here if not any(x is index for index in indices)]
        waiting = any(x.dtype == torch.bool or not isinstance(x, OnDevice) for x in indices)
    else:
        waiting = bool(READS_VALUES & set(operation.tags))
    changed = arguments[:1] if operation._schema.is_mutable and "out" not in options else ()
    mixed = any(x.ndim or any(x is each for each in changed) for x in here)
    if mixed and not options.get("device"):
        raise RuntimeError(f"{operation} got tensors on two devices")
    return waiting


class _Operations(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        return _run(operation, arguments, options or {})


class _Constructors(TorchFunctionMode):
    """These copy to a device without passing through the dispatcher's modes."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function in (torch.tensor, torch.as_tensor) and options.get("device"):
            device = options.pop("device")
            return function(*arguments, **options).to(device)
        return function(*arguments, **options)


def _load(path, map_location=None, load=torch.load, **options):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(map_location), load(path, **options))


@contextmanager
def plugged_in():
    with (
        _Operations(),
        _Constructors(),
        mock.patch.object(torch, "load", _load),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
