"""Attention, the transformer block, routers and experts: what all model families are made of."""

from imoe.layers.attention import Attention, DotProductAttention, KeyValueCache, rotary_angles
from imoe.layers.block import Block, BlockOutput, recompute
from imoe.layers.experts import Experts, FeedForward
from imoe.layers.losses import RoutingLoss
from imoe.layers.moe import MoE, count_parameters
from imoe.layers.placement import MoESettings, build_feed_forwards
from imoe.layers.router import Router, RoutingSums

__all__ = [
    'Attention',
    'Block',
    'BlockOutput',
    'DotProductAttention',
    'Experts',
    'FeedForward',
    'KeyValueCache',
    'MoE',
    'MoESettings',
    'Router',
    'RoutingLoss',
    'RoutingSums',
    'build_feed_forwards',
    'count_parameters',
    'recompute',
    'rotary_angles',
]
