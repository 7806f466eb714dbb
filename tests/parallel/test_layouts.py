"""Every layout against one process with the same global batch."""

import pytest
import torch

from imoe.checkpoint import Checkpoint
from tests.parallel.runs import assert_same_run, lm_config, on_ranks, train_all
from tests.toys import records

slow = pytest.mark.slow


def compare(tmp_path, size, layouts, tolerance=1e-5, **changes):
    train_all([lm_config(tmp_path / 'one', **changes)])
    configs = [lm_config(tmp_path / str(i), parallel=layout, **changes) for i, layout in enumerate(layouts)]
    on_ranks(size, train_all, configs)
    for config in configs:
        print(config['parallel'])
        assert_same_run(config['work_dir'], tmp_path / 'one', tolerance)
    return records(tmp_path / 'one', 'train')


ALONE = [
    {},
    dict(fsdp=True),
    dict(expert=2),
    dict(tensor=2),
    dict(context=2),
    dict(pipeline=2),
    dict(pipeline=2, virtual_pipeline=2),
]


def test_each_kind_alone(tmp_path):
    lines = compare(tmp_path, 2, ALONE)
    assert all(line['grad_norm'] > 0.5 for line in lines), 'clipping must be at work'
    assert all(line['expert_load']['layers.0.feed_forward'][2:] == [0, 0] for line in lines)


@slow
def test_four_ranks(tmp_path):
    layouts = [
        {},
        dict(fsdp=True, expert=2),
        dict(fsdp=True, expert=4),
        dict(expert=2),
        dict(tensor=2),
        dict(fsdp=True, tensor=2),
        dict(expert=2, tensor=2),
        dict(context=4),
        dict(pipeline=4),
        dict(fsdp=True, pipeline=2),
        dict(pipeline=2, virtual_pipeline=2),
        dict(fsdp=True, hybrid_shard=2, expert=4),
        dict(fsdp=True, expert=2, pipeline=2),
    ]
    compare(tmp_path, 4, layouts, total_iters=3)


@slow
def test_eight_ranks_with_everything_at_once(tmp_path):
    layouts = [
        dict(fsdp=True, expert=2, tensor=2, context=2, pipeline=2, virtual_pipeline=2),
        dict(fsdp=True, expert=2, tensor=2),
        dict(fsdp=True, hybrid_shard=4, expert=2),
    ]
    compare(tmp_path, 8, layouts, total_iters=3, recompute=True, model__moe__num_shared_experts=1)


@slow
def test_three_ranks_with_uneven_shards_and_stages(tmp_path):
    compare(tmp_path, 3, [dict(fsdp=True), dict(pipeline=3)], train_data__global_batch_size=6)


VARIANTS = {
    'pooled loss': dict(model__moe__aux_loss='pooled'),
    'dropping': dict(model__moe__capacity_factor=0.8, model__moe__capacity_order='priority'),
    'biased and shared experts': dict(
        model__moe__activation='gelu', model__moe__bias=True, model__moe__num_shared_experts=1
    ),
    'a dense first stage': dict(model__moe__layers=[2, 3], custom_hooks=None),
    'a frozen first stage': dict(optimizer__frozen=['embedding', 'layers.0', 'layers.1']),
    'left padding': dict(train_data__dataset=dict(type='RaggedText', left_padded=True)),
    'recomputation': dict(recompute=True),
    'short last updates': dict(
        total_epochs=2, train_data__dataset=dict(type='RaggedText', size=11), train_data__batch_size=1
    ),
    'an average': dict(custom_hooks=[dict(type='EMAHook', decay=0.5)]),
    'the greatest entry as norm': dict(optimizer_config=dict(grad_clip=dict(max_norm=0.05, norm_type='inf'))),
}


@slow
@pytest.mark.parametrize('variant', VARIANTS)
def test_variants_of_the_run(tmp_path, variant):
    compare(tmp_path, 2, ALONE, **dict(total_iters=3, train_data__batch_size=2) | VARIANTS[variant])


@slow
def test_a_dense_model(tmp_path):
    layouts = [layout for layout in ALONE if 'expert' not in layout]
    compare(tmp_path, 2, layouts, model__moe=None, custom_hooks=None, total_iters=2)


@slow
@pytest.mark.parametrize(
    'optimizer',
    [
        dict(type='BertAdam', lr=1e-3, eps=1e-3, max_grad_norm=0.02),
        dict(type='LAMB', lr=1e-2, eps=1e-3, weight_decay=0.01),
        dict(type='LARS', lr=10.0, momentum=0.9, weight_decay=0.01),
        dict(type='AdamW', lr=1e-3, eps=1e-3),
        dict(type='AdamW', lr=1e-3, eps=1e-3, foreach=True),
    ],
    ids=lambda optimizer: optimizer['type'],
)
def test_optimizers_under_fsdp_and_split_experts(tmp_path, optimizer):
    compare(tmp_path, 4, [dict(fsdp=True), dict(fsdp=True, expert=2)], optimizer=optimizer, total_iters=3)


@slow
@pytest.mark.parametrize(
    'precision', [dict(bf16=True), dict(fp16=dict(init_scale=256.0))], ids=['bf16', 'fp16']
)
def test_mixed_precision_keeps_fp32_weights_and_follows_one_process(tmp_path, precision):
    """All experts are chosen here: otherwise rounding would flip choices, and no bound would mean much."""
    changes = dict(model__moe__top_k=4, custom_hooks=None, total_iters=2, **precision)
    layouts = [*ALONE, dict(pipeline=2, pipeline_dtype='bfloat16')]
    compare(tmp_path, 2, layouts, tolerance=2e-2, **changes)
    assert records(tmp_path / '7') != records(tmp_path / '5'), 'the hidden states must have been rounded'
    assert {weight.dtype for weight in Checkpoint(tmp_path / '1').weights().values()} == {torch.float32}
