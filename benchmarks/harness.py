"""Measurement for the benchmarks. Only ratios from one interleaved run mean anything across machines."""

import contextlib
import itertools
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor


def time_interleaved(
    candidates: Mapping[str, Callable[[], object]], rounds: int, device: torch.device | str = 'cpu'
) -> dict[str, float]:
    """The median seconds of each candidate, after one round of warm-up.

    Each round calls every candidate once, starting one further on, so that a busy spell of the machine and
    the state left by a neighbour fall on all alike.
    """
    names = list(candidates)
    times: dict[str, list[float]] = {name: [] for name in names}
    for round_ in range(rounds + 1):
        first = round_ % len(names)
        for name in names[first:] + names[:first]:
            start = now(device)
            candidates[name]()
            times[name].append(now(device) - start)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def saved_bytes(forward: Callable[[], object], parameters: Iterable[Tensor]) -> int:
    """The bytes that ``forward`` keeps for backward, counting each storage once and ``parameters`` never."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        # Holding the storage stops its address from being used again.
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward()
    for parameter in parameters:
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


class PeakMemory:
    """The most bytes of tensors that were allocated between ``start`` and ``stop`` and held at once."""

    def __init__(self, device: torch.device) -> None:
        self._device, self.bytes = device, 0

    def start(self) -> None:
        if self._device.type == 'cuda':
            torch.cuda.reset_peak_memory_stats(self._device)
            self.bytes = -torch.cuda.memory_allocated(self._device)
        else:
            self._profile = torch.autograd.profiler.profile(profile_memory=True).__enter__()

    def stop(self) -> None:
        if self._device.type == 'cuda':
            self.bytes += torch.cuda.max_memory_allocated(self._device)
        else:
            self._profile.__exit__(None, None, None)
            events = sorted(self._profile.kineto_results.events(), key=lambda event: event.start_ns())
            self.bytes = max(itertools.accumulate(e.nbytes() for e in events if e.name() == '[memory]'))


def describe_machine(device: torch.device | str = 'cpu') -> str:
    """The hardware, and the versions of torch and of the peers that are installed, in one line."""
    versions = [f'torch {torch.__version__}']
    for peer in ('transformers', 'mmengine', 'decord'):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f'{peer} {metadata.version(peer)}')
    if torch.device(device).type == 'cuda':
        return f'{torch.cuda.get_device_name(device)}; {", ".join(versions)}'
    info = Path('/proc/cpuinfo')
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(':')[2].strip() for line in lines if line.startswith('model name')]
    model, capability = models[0] if models else platform.machine(), torch.backends.cpu.get_cpu_capability()
    return f'{model} ({capability}), {torch.get_num_threads()} thread(s); {", ".join(versions)}'


def now(device: torch.device | str) -> float:
    """The clock, once the device has caught up."""
    if torch.device(device).type == 'cuda':
        torch.cuda.synchronize(device)
    return time.perf_counter()
