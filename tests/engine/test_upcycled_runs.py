"""The key ``upcycle`` on a user's model, against a plain loop, one process and an unbroken run."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import imoe
from imoe.builder import build_runner
from imoe.builder.evaluation import evaluate_checkpoint
from imoe.builder.plan import describe_run
from imoe.errors import ConfigError
from imoe.layers import upcycle
from imoe.models import ModelOutput
from imoe.registry import MODELS
from tests.parallel.runs import assert_identical_run, assert_same_run, on_ranks, train_all
from tests.toys import ToyData, records, toy_config

UPCYCLE = dict(targets=['mlp'], num_experts=4, top_k=2, aux_loss_coef=0.5, z_loss_coef=0.01)


class MixerBlock(nn.Module):
    def __init__(self, activation, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.mlp = nn.Sequential(nn.Linear(8, 12), activation, nn.Dropout(dropout), nn.Linear(12, 8))

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@MODELS.register_module()
class MlpNet(nn.Module):
    """Each of a sample's four numbers is a token. One MLP suits the fused op, and one does not."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Linear(1, 8)
        self.layers = nn.Sequential(MixerBlock(nn.GELU(), 0.0), MixerBlock(nn.ReLU(), dropout))
        self.head = nn.Linear(32, 3)

    def forward(self, inputs, labels):
        logits = self.head(self.layers(self.embed(inputs[..., None])).flatten(1))
        return dict(loss=F.cross_entropy(logits, labels), logits=logits)


@MODELS.register_module()
class MlpNetByBlock(MlpNet):
    """It starts on the meta device, and returns sums, one of which is an ``aux_loss`` of its own."""

    def blocks(self):
        return list(self.layers)

    def reset_parameters(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.3)

    def loss_counts(self, inputs, labels):
        return dict(cross_entropy=len(labels), aux_loss=3 * len(labels))

    def forward(self, inputs, labels):
        loss, logits = super().forward(inputs, labels).values()
        return ModelOutput(dict(cross_entropy=loss * len(labels), aux_loss=logits.square().sum() / 10))


def config_of(work_dir, model='MlpNet', **changes):
    base = dict(
        custom_imports=dict(imports=[__name__]),
        model=dict(type=model),
        upcycle=UPCYCLE,
        train_data__shuffle=False,
        optimizer=dict(type='SGD', lr=0.1),
        total_iters=3,
        log_level='ERROR',
    )
    return toy_config(work_dir, **base | changes)


def first_model(config):
    runner = build_runner(config)
    with runner.resources:
        return runner.model.eval()


@pytest.mark.parametrize('model', ['MlpNet', 'MlpNetByBlock'])
@pytest.mark.parametrize(
    'changes', [{}, dict(train_data__batch_size=2, gradient_accumulation_steps=2, recompute=True)]
)
def test_a_run_equals_a_plain_loop(tmp_path, model, changes):
    network = first_model(config_of(tmp_path / 'dense', model, upcycle=None)).train()
    routing = upcycle(network, **UPCYCLE)
    optimizer, data = torch.optim.SGD(network.parameters(), lr=0.1), ToyData()
    runner = imoe.train(config_of(tmp_path / 'run', model, **changes))
    for index, record in enumerate(records(tmp_path / 'run', 'train')):
        batch = data.inputs[4 * index : 4 * index + 4], data.labels[4 * index : 4 * index + 4]
        with routing:
            output = network(*batch)
        if model == 'MlpNet':
            loss = output['loss']
        else:
            loss = sum(output.losses[name] / count for name, count in network.loss_counts(*batch).items())
        loss = loss + sum(routing.losses().values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        assert record['loss'] == pytest.approx(loss.item(), abs=1e-5)
        assert record['moe_aux_loss'] == pytest.approx(routing.losses()['moe_aux_loss'].item(), abs=1e-5)
        load = routing.sums['layers.1.mlp.moe'].counts / 32
        assert record['expert_load']['layers.1.mlp.moe'] == pytest.approx(load.tolist())
    torch.testing.assert_close(runner.model.state_dict(), network.state_dict())
    assert 'moe_aux_loss' not in records(tmp_path / 'run', 'val')[-1]


def test_resuming_testing_and_loading(tmp_path):
    changes = dict(model__dropout=0.3, upcycle=UPCYCLE | dict(bias_update_rate=0.01))
    config = config_of(tmp_path / 'run', **changes)
    trained = imoe.train(config).model
    assert trained.layers[0].mlp.moe.router.selection_bias.any()
    assert 'layers.0.mlp.moe' in (tmp_path / 'run/experts.jsonl').read_text()
    assert f'{sum(p.numel() for p in trained.parameters()):,} in total' in describe_run(config)
    scores = evaluate_checkpoint(config, tmp_path / 'run')
    assert scores['loss'] == pytest.approx(records(tmp_path / 'run', 'val')[-1]['loss'])
    for model in None, MlpNet():
        loaded = imoe.load_model(tmp_path / 'run', model=model)
        torch.testing.assert_close(loaded.state_dict(), trained.state_dict())

    imoe.train(config_of(tmp_path / 'broken', custom_hooks=[dict(type='StopAt', iteration=1)], **changes))
    imoe.train(config_of(tmp_path / 'broken', **changes), resume=True)
    assert_identical_run(tmp_path / 'broken', tmp_path / 'run')


@pytest.mark.parametrize('model', ['MlpNet', 'MlpNetByBlock'])
def test_load_from_takes_the_dense_weights(tmp_path, model):
    dense = imoe.train(config_of(tmp_path / 'dense', model, upcycle=None, seed=5)).model
    torch.save(dense.state_dict(), tmp_path / 'dense.pth')
    settings = UPCYCLE | dict(num_shared_experts=1)
    expected = copy.deepcopy(dense)
    upcycle(expected, **settings)
    for source in 'dense', 'dense.pth':
        load_from = dict(path=str(tmp_path / source), strict=True)
        found = first_model(
            config_of(tmp_path / f'from_{source}', model, load_from=load_from, upcycle=settings)
        )
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_lora_and_quantized_weights_work_on_the_unfused_experts(tmp_path):
    changes = dict(lora=dict(rank=2), frozen_dtype='int8', optimizer__lr=1.0)
    model = imoe.train(config_of(tmp_path, 'MlpNetByBlock', **changes)).model
    experts = model.layers[1].mlp.moe.experts
    assert experts.up_lora_b.any() and experts.down_lora_b.any()
    x, ids, weights = torch.randn(6, 8), torch.arange(12).view(6, 2) % 4, torch.rand(6, 2)
    experts.unfused.activation = nn.GELU()
    unfused = experts(x, ids, weights)
    del experts.compute
    torch.testing.assert_close(unfused, experts(x, ids, weights))


@pytest.mark.parametrize(
    ('changes', 'message'),
    [
        (dict(upcycle__targets=['ffn']), r"upcycle\.targets: 'ffn' matches no module.*layers\.\*\.mlp"),
        (dict(upcycle__topk=1), r"upcycle\.topk: unknown key.*'top_k'"),
        (dict(upcycle={}), r'upcycle\.targets: is required'),
        (dict(parallel=dict(tensor=2)), 'upcycle: works with fsdp and expert'),
    ],
)
def test_a_dry_run_finds_a_mistake(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        describe_run(config_of(tmp_path, **changes))


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    changes = dict(train_data__batch_size=1, train_data__global_batch_size=4, total_epochs=1)
    layouts = [{}, dict(fsdp=True), dict(expert=2)]
    configs = {}
    for model in 'MlpNet', 'MlpNetByBlock':
        train_all([config_of(tmp_path / model, model, **changes, total_iters=None)])
        for index, layout in enumerate(layouts):
            options = dict(parallel=layout, recompute=bool(layout), total_iters=None)
            configs[model, index] = config_of(tmp_path / f'{model}{index}', model, **changes, **options)
    on_ranks(2, train_all, list(configs.values()))
    for (model, _), config in configs.items():
        assert_same_run(config['work_dir'], tmp_path / model)
