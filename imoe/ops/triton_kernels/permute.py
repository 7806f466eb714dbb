"""Grouping by expert, and the copies between token order and expert order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imoe.ops.triton_kernels import launching
from imoe.ops.triton_kernels.launching import ceil_div, dense, power_of_two

_CHUNK = 512  # The assignments that one program sorts.
_TOKENS, _COLUMNS = 4, 256  # What one program copies.


def group(expert_ids: Tensor, num_experts: int, keep: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """A stable counting sort without atomics. Bucket E is for the dropped assignments.

    1. Each program sorts a chunk of the assignments, and counts its buckets in a ``[bucket, chunk]`` table.
    2. A running sum over that table gives the end of each chunk's rows in each bucket.
    3. Each program moves its assignments to those rows.
    """
    size = expert_ids.numel()
    chunks = max(ceil_div(size, _CHUNK), 1)
    keys = expert_ids.new_empty(chunks * _CHUNK, dtype=torch.int32)
    counts, chunk_ends = expert_ids.new_empty(2, (num_experts + 1) * chunks, dtype=torch.int32)
    offsets, assignments = expert_ids.new_empty(num_experts + 1), expert_ids.new_empty(size)
    slots = expert_ids.new_empty(expert_ids.shape)
    sizes = dict(EXPERTS=num_experts, BUCKETS=min(power_of_two(num_experts + 1), 1024), CHUNK=_CHUNK)
    launching.launch(_count, chunks, dense(expert_ids), dense(keep), keys, counts, chunk_ends, size, **sizes)
    ends = counts.cumsum(0, dtype=torch.int32)
    launching.launch(_place, chunks, keys, ends, chunk_ends, offsets, assignments, slots, size, **sizes)
    return offsets, assignments, slots


def gather(x: Tensor, weights: Tensor | None, assignments: Tensor, slots: Tensor) -> Tensor:
    rows = x.new_empty(len(assignments), x.shape[1])
    _launch_by_token(_gather, slots, x, weights, assignments, rows)
    return rows


def combine(rows: Tensor, weights: Tensor | None, slots: Tensor) -> Tensor:
    out = rows.new_empty(len(slots), rows.shape[1])
    _launch_by_token(_combine, slots, rows, weights, out)
    return out


def dots(rows: Tensor, x: Tensor, slots: Tensor) -> Tensor:
    out = rows.new_empty(slots.shape, dtype=torch.float32)
    sizes = dict(WIDTH=x.shape[1], TOP_K=slots.shape[1], COLUMNS=_COLUMNS)
    launching.launch(_dots, slots.numel(), dense(rows), dense(x), dense(slots), out, **sizes, num_warps=1)
    return out


def _launch_by_token(
    kernel: triton.JITFunction, slots: Tensor, source: Tensor, *others: Tensor | None
) -> None:
    tokens, top_k = slots.shape
    programs = ceil_div(tokens, _TOKENS) * ceil_div(source.shape[1], _COLUMNS)
    sizes = dict(WIDTH=source.shape[1], TOP_K=top_k, TOKENS=_TOKENS, COLUMNS=_COLUMNS)
    launching.launch(kernel, programs, *map(dense, (source, *others, slots)), tokens, **sizes)


@triton.jit(do_not_specialize=['size'], debug=True)  # Without `debug`, the assertion is left out.
def _count(
    expert_ids: tl.tensor,
    keep: tl.tensor,
    keys: tl.tensor,
    counts: tl.tensor,
    chunk_ends: tl.tensor,
    size: tl.tensor,
    EXPERTS: tl.constexpr,
    BUCKETS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk, place = tl.program_id(0), tl.arange(0, CHUNK)
    assignment = chunk * CHUNK + place
    exists = assignment < size
    kept = exists
    if keep is not None:
        kept = tl.load(keep + assignment, exists, other=0) != 0
    expert = tl.load(expert_ids + assignment, kept, other=0)
    in_range = (expert >= 0) & (expert < EXPERTS)
    tl.device_assert(in_range, 'every_expert_index_is_in_range')
    # Places past the end get a bucket that is not counted, and so sort last.
    bucket = tl.where(kept & in_range, expert.to(tl.int32), tl.where(exists, EXPERTS, EXPERTS + 1))
    tl.store(keys + assignment, tl.sort(bucket * CHUNK + place))
    before = 0
    for first in range(0, EXPERTS + 1, BUCKETS):
        counted = (bucket >= first) & (bucket < first + BUCKETS) & exists
        found = tl.histogram(bucket - first, BUCKETS, mask=counted)
        buckets = first + tl.arange(0, BUCKETS)
        cells = buckets * tl.num_programs(0) + chunk
        tl.store(counts + cells, found, buckets <= EXPERTS)
        tl.store(chunk_ends + cells, before + tl.cumsum(found), buckets <= EXPERTS)
        before += tl.sum(found)


@triton.jit(do_not_specialize=['size'])
def _place(
    keys: tl.tensor,
    ends: tl.tensor,
    chunk_ends: tl.tensor,
    offsets: tl.tensor,
    assignments: tl.tensor,
    slots: tl.tensor,
    size: tl.tensor,
    EXPERTS: tl.constexpr,
    BUCKETS: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunk, place = tl.program_id(0), tl.arange(0, CHUNK)
    exists = chunk * CHUNK + place < size
    key = tl.load(keys + chunk * CHUNK + place)
    bucket, assignment = key // CHUNK, chunk * CHUNK + key % CHUNK
    cell = bucket * tl.num_programs(0) + chunk
    row = tl.load(ends + cell, exists) - tl.load(chunk_ends + cell, exists) + place
    tl.store(assignments + row, tl.where(bucket < EXPERTS, assignment, -1), exists)
    tl.store(slots + assignment, tl.where(bucket < EXPERTS, row, -1), exists)
    if chunk == 0:
        for first in range(0, EXPERTS + 1, BUCKETS):
            expert = first + tl.arange(0, BUCKETS)
            start = tl.load(
                ends + expert * tl.num_programs(0) - 1, (expert > 0) & (expert <= EXPERTS), other=0
            )
            tl.store(offsets + expert, start, expert <= EXPERTS)


@triton.jit
def _own_tokens(
    num_tokens: tl.tensor, WIDTH: tl.constexpr, TOKENS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's ``[TOKENS, 1]`` tokens and ``[1, COLUMNS]`` columns, and which of each exist."""
    blocks: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // blocks).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return token, column, token < num_tokens, column < WIDTH


@triton.jit(do_not_specialize=['num_tokens'])
def _gather(
    x: tl.tensor,
    weights: tl.tensor,
    assignments: tl.tensor,
    rows: tl.tensor,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """By token rather than by row, so that ``x`` is read once and not k times."""
    token, column, is_token, is_column = _own_tokens(num_tokens, WIDTH, TOKENS, COLUMNS)
    values = tl.load(x + token * WIDTH + column, is_token & is_column)
    for choice in tl.range(TOP_K, loop_unroll_factor=8):
        assignment = token * TOP_K + choice
        row = tl.load(slots + assignment, is_token, other=-1)
        copy = values
        if weights is not None:
            copy = (values * tl.load(weights + assignment, is_token)).to(values.dtype)
        tl.store(rows + row * WIDTH + column, copy, (row >= 0) & is_column)
        # There are as many rows as assignments, so this loop also meets each unused row once.
        unused = tl.load(assignments + assignment, is_token, other=0) < 0
        tl.store(rows + assignment * WIDTH + column, tl.zeros_like(values), unused & is_column)


@triton.jit(do_not_specialize=['num_tokens'])
def _combine(
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token, column, is_token, is_column = _own_tokens(num_tokens, WIDTH, TOKENS, COLUMNS)
    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for choice in tl.range(TOP_K, loop_unroll_factor=8):
        row = tl.load(slots + token * TOP_K + choice, is_token, other=-1)
        term = tl.load(rows + row * WIDTH + column, (row >= 0) & is_column, other=0).to(tl.float32)
        if weights is not None:
            term *= tl.load(weights + token * TOP_K + choice, row >= 0, other=0)
        total += term
    tl.store(out + token * WIDTH + column, total, is_token & is_column)


@triton.jit
def _dots(
    rows: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    assignment = tl.program_id(0).to(tl.int64)
    row = tl.load(slots + assignment)
    total = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, WIDTH, COLUMNS):
        column = first + tl.arange(0, COLUMNS)
        wanted = (column < WIDTH) & (row >= 0)
        left = tl.load(rows + row * WIDTH + column, wanted, other=0).to(tl.float32)
        total += left * tl.load(x + assignment // TOP_K * WIDTH + column, wanted, other=0).to(tl.float32)
    tl.store(out + assignment, tl.sum(total))
