"""The router: its matmul on tensor cores, and scores, top-k and statistics in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from imoe.ops import reference
from imoe.ops.triton_kernels import launching
from imoe.ops.triton_kernels.launching import ceil_div, dense, power_of_two

_SCORES = 2048  # What one program holds in registers. A token with more goes to the reference kernels.


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    logits = x.new_empty(len(x), len(weight), dtype=torch.float32)
    is_half = x.dtype == weight.dtype != torch.float32
    rows, columns = 64, min(max(power_of_two(len(weight)), 16), 128 if is_half else 64)
    programs = ceil_div(len(x), rows) * ceil_div(len(weight), columns)
    sizes = dict(
        EXPERTS=len(weight), WIDTH=x.shape[1], ROWS=rows, COLUMNS=columns, DEPTH=64 if is_half else 32
    )
    launching.launch(_logits, programs, dense(x), dense(weight), logits, len(x), **sizes, IS_HALF=is_half)
    return logits


def route(
    logits: Tensor,
    real: Tensor | None,
    bias: Tensor | None,
    top_k: int,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> tuple[Tensor, ...]:
    batch, length, experts = logits.shape
    if experts > _SCORES:
        return reference.route(logits, real, bias, top_k, sigmoid, normalize, scale)
    blocks, sizes = _blocks(logits, top_k, sigmoid, normalize)
    ids = logits.new_empty(batch, length, top_k, dtype=torch.int64)
    by_token = ids, logits.new_empty(ids.shape), logits.new_empty(ids.shape), logits.new_empty(logits.shape)
    # Each program sums over its own tokens, and a second kernel over the programs, so there are no atomics.
    partial = logits.new_empty(batch, blocks, 2 * experts + 1)
    sums = ids.new_empty(batch, experts), logits.new_empty(batch, experts), logits.new_empty(batch)
    inputs = map(dense, (logits, real, bias))
    sizes['CHOICES'] = power_of_two(top_k)
    launching.launch(_route, batch * blocks, *inputs, *by_token, partial, length, float(scale), **sizes)
    programs = batch * ceil_div(2 * experts + 1, 8)
    launching.launch(_sum_blocks, programs, partial, *sums, blocks, EXPERTS=experts, ROWS=256, COLUMNS=8)
    return *by_token, *sums


def route_backward(
    logits: Tensor,
    real: Tensor | None,
    ids: Tensor,
    grad_scores: Tensor | None,
    grad_weights: Tensor | None,
    grad_probabilities: Tensor | None,
    grad_probability_sums: Tensor | None,
    sigmoid: bool,
    normalize: bool,
    scale: float,
) -> Tensor:
    inputs = logits, real, ids, grad_scores, grad_weights, grad_probabilities, grad_probability_sums
    batch, length, experts = logits.shape
    if experts > _SCORES:
        return reference.route_backward(*inputs, sigmoid, normalize, scale)
    blocks, sizes = _blocks(logits, ids.shape[2], sigmoid, normalize)
    grad = logits.new_empty(logits.shape)
    launching.launch(
        _route_backward, batch * blocks, *map(dense, inputs), grad, length, float(scale), **sizes
    )
    return grad


def _blocks(logits: Tensor, top_k: int, sigmoid: bool, normalize: bool) -> tuple[int, dict[str, int]]:
    """How many programs a sequence takes, and the constants of both directions."""
    _, length, experts = logits.shape
    columns = power_of_two(experts)
    tokens = min(_SCORES // columns, 128)
    sizes = dict(EXPERTS=experts, TOP_K=top_k, TOKENS=tokens, COLUMNS=columns)
    return ceil_div(length, tokens), dict(sizes, SIGMOID=sigmoid, NORMALIZE=normalize)


@triton.jit(do_not_specialize=['num_tokens'])
def _logits(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    num_tokens: tl.tensor,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_HALF: tl.constexpr,
) -> None:
    """Products of two half-precision numbers are exact in fp32. Others take three TF32 matmuls."""
    blocks: tl.constexpr = (EXPERTS + COLUMNS - 1) // COLUMNS
    token = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, WIDTH, DEPTH):
        depth = first + tl.arange(0, DEPTH)
        left = tl.load(x + token * WIDTH + depth[None, :], (token < num_tokens) & (depth < WIDTH)[None, :], 0)
        right = tl.load(
            weight + expert * WIDTH + depth[:, None], (expert < EXPERTS) & (depth < WIDTH)[:, None], 0
        )
        if IS_HALF:
            total = tl.dot(left, right, total)
        else:
            total = tl.dot(left.to(tl.float32), right.to(tl.float32), total, 'tf32x3')
    tl.store(logits + token * EXPERTS + expert, total, (token < num_tokens) & (expert < EXPERTS))


@triton.jit
def _own_tokens(
    real: tl.tensor, length: tl.tensor, TOKENS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's sequence, its ``[TOKENS, 1]`` tokens, which of them exist, and which are not padding."""
    blocks = tl.cdiv(length, TOKENS)
    sequence = (tl.program_id(0) // blocks).to(tl.int64)
    position = tl.program_id(0) % blocks * TOKENS + tl.arange(0, TOKENS)[:, None]
    token, exists = sequence * length + position, position < length
    counted = exists
    if real is not None:
        counted = tl.load(real + token, exists, other=0) != 0
    return sequence, token, exists, counted


@triton.jit
def _total(scores: tl.tensor) -> tl.tensor:
    return tl.sum(scores, 1, keep_dims=True) + 1e-20  # Sigmoids can all round to zero.


@triton.jit
def _score(logits: tl.tensor, SIGMOID: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the same scaled to sum to 1."""
    if SIGMOID:
        scores = tl.sigmoid(logits)
        probabilities = scores / _total(scores)
    else:
        scores = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        scores /= _total(scores)
        probabilities = scores
    return scores, probabilities


@triton.jit(do_not_specialize=['length'])
def _route(
    logits: tl.tensor,
    real: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    weights: tl.tensor,
    probabilities: tl.tensor,
    partial: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    _, token, exists, counted = _own_tokens(real, length, TOKENS)
    expert, choice = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHOICES)[None, :]
    is_expert, cell = expert < EXPERTS, token * EXPERTS + expert
    all_scores, shares = _score(tl.load(logits + cell, exists & is_expert, other=-float('inf')), SIGMOID)
    tl.store(probabilities + cell, shares, exists & is_expert)

    merit = all_scores
    if bias is not None:
        merit += tl.load(bias + expert, is_expert)
    # Minus infinity marks what cannot be chosen, so that the ids are valid and distinct for any input.
    merit = tl.where(merit != merit, float('inf'), tl.maximum(merit, -3e38))
    merit = tl.where(is_expert, merit, -float('inf'))
    best, best_scores = tl.zeros((TOKENS, CHOICES), tl.int32), tl.zeros((TOKENS, CHOICES), tl.float32)
    for rank in range(TOP_K):
        winner = tl.argmax(merit, 1, keep_dims=True)
        score = tl.sum(tl.where(expert == winner, all_scores, 0), 1, keep_dims=True)
        best, best_scores = (
            tl.where(choice == rank, winner, best),
            tl.where(choice == rank, score, best_scores),
        )
        merit = tl.where(expert == winner, -float('inf'), merit)
    assignment, is_assignment = token * TOP_K + choice, exists & (choice < TOP_K)
    tl.store(ids + assignment, best, is_assignment)
    tl.store(scores + assignment, best_scores, is_assignment)
    if NORMALIZE:
        best_scores /= _total(best_scores)
    tl.store(weights + assignment, best_scores * scale, is_assignment)

    partial += tl.program_id(0).to(tl.int64) * (2 * EXPERTS + 1)
    chosen = (counted & (merit == -float('inf'))).to(tl.float32)
    shares = tl.where(counted, shares, 0)
    tl.store(partial + expert, tl.sum(chosen, 0, keep_dims=True), is_expert)
    tl.store(partial + EXPERTS + expert, tl.sum(shares, 0, keep_dims=True), is_expert)
    tl.store(partial + 2 * EXPERTS, -tl.sum(shares * tl.log(tl.maximum(shares, 1e-30))))


@triton.jit(do_not_specialize=['blocks'])
def _sum_blocks(
    partial: tl.tensor,
    counts: tl.tensor,
    probability_sums: tl.tensor,
    entropy: tl.tensor,
    blocks: tl.tensor,
    EXPERTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Counts are exact in fp32 for sequences of up to 2 ** 24 tokens."""
    width: tl.constexpr = 2 * EXPERTS + 1
    parts: tl.constexpr = (width + COLUMNS - 1) // COLUMNS
    sequence = (tl.program_id(0) // parts).to(tl.int64)
    column = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    totals = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, blocks, ROWS):
        block = first + tl.arange(0, ROWS)[:, None]
        cell = (sequence * blocks + block) * width + column[None, :]
        totals += tl.load(partial + cell, (block < blocks) & (column < width)[None, :], other=0)
    total = tl.sum(totals, 0)
    is_probability = (column >= EXPERTS) & (column < 2 * EXPERTS)
    tl.store(counts + sequence * EXPERTS + column, total.to(tl.int64), column < EXPERTS)
    tl.store(probability_sums + sequence * EXPERTS + column - EXPERTS, total, is_probability)
    tl.store(entropy + sequence + column - 2 * EXPERTS, total, column == 2 * EXPERTS)


@triton.jit
def _sum_to_one_backward(grad: tl.tensor, scores: tl.tensor) -> tl.tensor:
    total = _total(scores)
    return (grad - tl.sum(grad * (scores / total), 1, keep_dims=True)) / total


@triton.jit(do_not_specialize=['length'])
def _route_backward(
    logits: tl.tensor,
    real: tl.tensor,
    ids: tl.tensor,
    grad_scores: tl.tensor,
    grad_weights: tl.tensor,
    grad_probabilities: tl.tensor,
    grad_probability_sums: tl.tensor,
    grad_logits: tl.tensor,
    length: tl.tensor,
    scale: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:
    sequence, token, exists, counted = _own_tokens(real, length, TOKENS)
    expert = tl.arange(0, COLUMNS)[None, :]
    cell, is_cell = token * EXPERTS + expert, exists & (expert < EXPERTS)
    scores, shares = _score(tl.load(logits + cell, is_cell, other=-float('inf')), SIGMOID)

    grad = tl.zeros((TOKENS, COLUMNS), tl.float32)
    if grad_probabilities is not None:
        grad += tl.load(grad_probabilities + cell, is_cell, other=0)
    if grad_probability_sums is not None:
        of_sums = tl.load(grad_probability_sums + sequence * EXPERTS + expert, expert < EXPERTS, other=0)
        grad += tl.where(counted, of_sums, 0)
    if SIGMOID:
        grad = _sum_to_one_backward(grad, scores)

    chosen, of_weights = tl.zeros((TOKENS, COLUMNS), tl.int1), tl.zeros((TOKENS, COLUMNS), tl.float32)
    for rank in tl.range(TOP_K, loop_unroll_factor=8):
        assignment = token * TOP_K + rank
        is_winner = expert == tl.load(ids + assignment, exists, other=0).to(tl.int32)
        chosen |= is_winner
        if grad_scores is not None:
            grad += tl.where(is_winner, tl.load(grad_scores + assignment, exists, other=0), 0)
        if grad_weights is not None:
            of_weights += tl.where(is_winner, tl.load(grad_weights + assignment, exists, other=0), 0)
    if NORMALIZE:
        of_weights = _sum_to_one_backward(of_weights, tl.where(chosen, scores, 0))
    grad += tl.where(chosen, of_weights * scale, 0)

    if SIGMOID:
        grad *= scores * (1 - scores)
    else:
        grad = shares * (grad - tl.sum(grad * shares, 1, keep_dims=True))
    tl.store(grad_logits + cell, grad, is_cell)
