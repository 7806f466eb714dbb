"""A decoder as a user would write it, with its own attention and only public names."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from imoe.errors import UserError
from imoe.layers import LMHead, MoE, ParallelPlan, RoutingLoss
from imoe.models import ModelOutput
from imoe.pretrained import WeightAdapter
from imoe.registry import ADAPTERS, MODELS


class WindowCore(nn.Module):
    """Causal attention over the last few tokens, on ``[batch, heads, length, head_size]``."""

    def __init__(self, window):
        super().__init__()
        self.window = window

    def forward(self, q, k, v):
        places = torch.arange(q.shape[2], device=q.device)
        distance = places[:, None] - places
        scores = q @ k.mT / q.shape[-1] ** 0.5
        return scores.masked_fill((distance < 0) | (distance >= self.window), -torch.inf).softmax(-1) @ v


class WindowAttention(nn.Module):
    def __init__(self, width, heads, window):
        super().__init__()
        self.head_size = width // heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.mix = WindowCore(window)
        self.out = nn.Linear(width, width)

    def forward(self, x):
        projections = self.query(x), self.key(x), self.value(x)
        q, k, v = (y.unflatten(-1, (-1, self.head_size)).transpose(1, 2) for y in projections)
        return self.out(self.mix(q, k, v).transpose(1, 2).flatten(2))


class ParallelBlock(nn.Module):
    """Attention and experts side by side, as in GPT-J."""

    def __init__(self, width, heads, window):
        super().__init__()
        self.ln = nn.LayerNorm(width)
        self.attn = WindowAttention(width, heads, window)
        self.moe = MoE(width, 12, num_experts=4, top_k=2, aux_loss_coef=0.1)

    def forward(self, x, mask):
        normed = self.ln(x)
        mixed, sums = self.moe(normed, mask)
        return x + self.attn(normed) + mixed, sums


@MODELS.register_module()
class WindowLM(nn.Module):
    def __init__(self, vocab_size=257, hidden_size=16, depth=2, heads=4, window=8):
        super().__init__()
        self.vocab_size, self.hidden_size = vocab_size, hidden_size
        self.depth, self.heads, self.window = depth, heads, window
        self.wte = nn.Embedding(vocab_size, hidden_size)
        self.wpe = nn.Embedding(32, hidden_size)
        self.h = nn.ModuleDict({str(i): ParallelBlock(hidden_size, heads, window) for i in range(depth)})
        self.ln_f = nn.LayerNorm(hidden_size)
        self.head = LMHead(hidden_size, vocab_size)
        self.routing_loss = RoutingLoss(self)

    def blocks(self):
        return list(self.h.values())

    def reset_parameters(self):
        for module in self.modules():
            if module is not self and hasattr(module, 'reset_parameters'):
                module.reset_parameters()

    def parallel_plan(self):
        return ParallelPlan(
            column_parallel=['h.*.attn.query', 'h.*.attn.key', 'h.*.attn.value'],
            row_parallel=['h.*.attn.out'],
            vocab_parallel=['head'],
            replicated=['h.*.ln'],
            tensor_divisors={'heads': self.heads},
            attention_cores=['h.*.attn.mix'],
            per_token=['h.*.ln'],
            context_divisors={'heads': self.heads},
            layers='h',
            first_stage=['wte', 'wpe'],
            last_stage=['ln_f', 'head'],
        )

    def token_inputs(self, input_ids, labels, lengths):
        mask = torch.arange(input_ids.shape[1], device=lengths.device) < lengths[:, None]
        targets = F.pad(labels.masked_fill(~mask, -100)[:, 1:], (0, 1), value=-100)
        return input_ids, targets, mask, None

    def features(self, x, mask=None, attention_mask=None, positions=None):
        if self.wte is not None:
            positions = torch.arange(x.shape[1], device=x.device) if positions is None else positions
            x = self.wte(x) + self.wpe(positions)
        routing = {}
        for name, block in self.h.items():
            x, routing[f'h.{name}.moe'] = block(x, mask)
        return x if self.ln_f is None else self.ln_f(x), routing

    def loss_counts(self, **batch):
        _, targets, mask, _ = self.token_inputs(**batch)
        return {'cross_entropy': (targets >= 0).sum(), **self.routing_loss.counts(mask.sum())}

    def forward(self, **batch):
        ids, targets, mask, _ = self.token_inputs(**batch)
        hidden, routing = self.features(ids, mask)
        losses = {'cross_entropy': self.head(hidden, targets)}
        if self.training:
            losses |= self.routing_loss(routing.values())
        return ModelOutput(losses, routing=routing)

    @torch.no_grad()
    def generate(self, ids, max_new_tokens, *, temperature, top_k, top_p, generator, eos_token_id):
        if top_k or top_p:
            raise UserError('WindowLM has neither top_k nor top_p.')
        for _ in range(max_new_tokens):
            logits = self.head(self.features(ids)[0][:, -1])
            if temperature:
                token = (logits / temperature).softmax(-1).multinomial(1, generator=generator)
            else:
                token = logits.argmax(-1, keepdim=True)
            ids = torch.cat([ids, token], 1)
            if token.item() == eos_token_id:
                break
        return ids


@ADAPTERS.register_module('window')
class WindowAdapter(WeightAdapter):
    model_class = WindowLM
    architecture = 'WindowForCausalLM'
    config_keys: ClassVar = {
        'vocab_size': 'vocab_size',
        'hidden_size': 'n_embd',
        'depth': 'n_layer',
        'heads': 'n_head',
        'window': 'sliding_window',
    }
    names: ClassVar = {
        'head': 'lm_head',
        'h.{}.attn.query': 'transformer.h.{}.attn.q_proj',
        'h.{}.moe.experts.down_weight': 'transformer.h.{}.experts.{}.down.weight',
    }
