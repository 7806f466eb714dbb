"""The Python half of the simulated CUDA device: ``torch.cuda``, collectives, and kernels that only CUDA has.

The device computes real numbers under CUDA's autocast rules, refuses tensors of mixed devices, and reports
host syncs. It cannot show races between streams, the order of NCCL's work, or speed.
"""

import warnings
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace

import torch
import torch._dynamo  # On import it would set up the parts of torch.cuda that are not simulated.
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future
from torch.utils._pytree import tree_leaves, tree_map_only

from imoe.ops import backends

BACKEND = 'simulated'
_COLLECTIVES = (
    'allreduce_ allreduce_coalesced_ broadcast_ allgather_ _allgather_base_ allgather_into_tensor_coalesced_ '
    'reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ alltoall_base_ scatter_ barrier '
    'send recv_'
)
_libraries = []  # Kernels are registered for as long as their library lives.


def install():
    """Call it once, in a process that loaded the compiled half before it imported torch."""
    _install_torch_cuda()
    _install_cuda_kernels()
    _install_collectives()
    _install_imoe_kernels()


def _install_imoe_kernels():
    """The reference kernels stand in for those of a card, and like them make no host sync."""
    backends._loaded['cuda', 'triton'] = _OnHost(backends.REFERENCE)


class _OnHost:
    """The functions of ``kernels``, for tensors of one simulated device."""

    def __init__(self, kernels):
        self._kernels = kernels

    def __getattr__(self, name):
        kernel = getattr(self._kernels, name)

        def run(*args):
            devices = {leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
            if len(devices) > 1:
                raise RuntimeError(
                    f'Expected all tensors to be on the same device, but {name} found {devices}'
                )
            device = devices.pop()
            results = kernel(*_on_host(args))
            return tree_map_only(Tensor, lambda result: result.to(device, non_blocking=True), results)

        return run


def _on_host(arguments):
    return tree_map_only(Tensor, torch.ops.simulated.host_alias, arguments)


class Event:
    """Work is done when it is queued, so there is never anything to wait for."""

    def __init__(self, **options):
        pass

    def record(self, stream=None):
        pass

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        pass


class Stream:
    """As idle as ``Event``. Each thread knows which one is current."""

    def __init__(self, device=None, priority=0):
        pass

    def record_event(self, event=None):
        return event or Event()

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False

    def synchronize(self):
        pass


_DEFAULT_STREAM = Stream()
_current_stream = ContextVar('stream', default=_DEFAULT_STREAM)


@contextmanager
def _using_stream(stream):
    previous = _current_stream.set(stream or _current_stream.get())
    try:
        yield
    finally:
        _current_stream.reset(previous)


def _set_device(device):
    index = device if isinstance(device, int) else torch.device(device).index
    torch._C._accelerator_setDeviceIndex(index)


def _install_torch_cuda():
    generator = torch.ops.simulated.generator()
    properties = SimpleNamespace(name='Simulated', major=9, minor=0, total_memory=80 << 30)
    replacements = dict(
        Event=Event,
        Stream=Stream,
        stream=_using_stream,
        current_stream=lambda device=None: _current_stream.get(),
        default_stream=lambda device=None: _DEFAULT_STREAM,
        synchronize=lambda device=None: None,
        set_sync_debug_mode=lambda mode: None,  # The compiled half always warns.
        is_current_stream_capturing=lambda: False,
        _initialized=True,
        _lazy_init=lambda: None,
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        device_count=lambda: 4,
        current_device=torch._C._accelerator_getDeviceIndex,
        set_device=_set_device,
        device=lambda device: nullcontext(),
        get_device_capability=lambda device=None: (properties.major, properties.minor),
        get_device_properties=lambda device=None: properties,
        max_memory_allocated=lambda device=None: 0,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
    )
    vars(torch.cuda).update(replacements)
    torch.accelerator.current_stream = torch.cuda.current_stream
    Tensor.record_stream = lambda tensor, stream: None

    resize_on_host = torch.UntypedStorage.resize_

    def resize(storage, size):
        if storage.is_cuda:
            torch.ops.simulated.resize_storage(storage, size)
            return storage
        return resize_on_host(storage, size)

    torch.UntypedStorage.resize_ = resize


def _register(namespace, kernels):
    library = torch.library.Library(namespace, 'IMPL', 'CUDA')
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter('ignore')  # That a kernel is replaced.
        for name, kernel in kernels.items():
            library.impl(name, kernel, allow_override=True)


def _install_cuda_kernels():
    """What only CUDA's kernels can do: take half precision and give fp32, or the reverse."""

    def softmax(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return torch.ops.aten._softmax.out(x, dim, False, out=x.new_empty(x.shape))

    def log_softmax(x, dim, half_to_float):
        x = x.float() if half_to_float else x
        return torch.ops.aten._log_softmax.out(x, dim, False, out=x.new_empty(x.shape))

    def softmax_backward(grad, output, dim, input_dtype):
        return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(input_dtype)

    def log_softmax_backward(grad, output, dim, input_dtype):
        return (grad - output.exp() * grad.sum(dim, keepdim=True)).to(input_dtype)

    def addmm_into(c, a, b, dtype, *, out, **factors):
        return torch.addmm(c, a.to(dtype), b.to(dtype), out=out, **factors)

    kernels = {
        '_softmax': softmax,
        '_log_softmax': log_softmax,
        '_softmax_backward_data': softmax_backward,
        '_log_softmax_backward_data': log_softmax_backward,
        'addmm.dtype_out': addmm_into,
        'mm.dtype': lambda a, b, dtype: a.to(dtype) @ b.to(dtype),
        'addmm.dtype': lambda c, a, b, dtype, **factors: c.to(dtype).addmm(
            a.to(dtype), b.to(dtype), **factors
        ),
    }
    _register('aten', kernels)


def _install_collectives():
    """A backend that, like NCCL, takes only tensors on the device. gloo carries them."""

    def create(store, rank, size, timeout):
        return dist.ProcessGroupGloo(store, rank, size, timeout)

    dist.Backend.register_backend(BACKEND, create, devices=['cuda'])
    _register('c10d', {name: _collective(name) for name in _COLLECTIVES.split()})


def _collective(name):
    op = getattr(torch.ops.c10d, name).default
    place = [argument.name for argument in op._schema.arguments].index('process_group')

    def kernel(*args):
        for tensor in tree_leaves(args[:place]):
            if tensor.device != torch.device('cuda', torch.cuda.current_device()):
                raise RuntimeError(f'{name} was given a tensor on {tensor.device}')
        group = _host_group(dist.ProcessGroup.unbox(args[place]))
        result = op(*_on_host(args[:place]), group.boxed(), *args[place + 1 :])
        if not isinstance(result, tuple):  # The work alone. Waiting for a send here could deadlock.
            return result
        dist.Work.unbox(result[1]).wait()
        done = torch.futures.Future()
        done.set_result(args[0])  # DDP takes its gradients from there, so they must be those on the device.
        return args[0], _create_work_from_future(done).boxed()

    return kernel


def _host_group(group):
    """The gloo backend of ``group``, in a group that takes tensors on the host."""
    host = dist.ProcessGroup(group.rank(), group.size())
    gloo = dist.ProcessGroup.BackendType.GLOO
    host._register_backend(torch.device('cpu'), gloo, group._get_backend(torch.device('cuda')))
    host._set_default_backend(gloo)
    return host
