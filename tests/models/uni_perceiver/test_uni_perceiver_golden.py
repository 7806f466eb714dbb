"""The model against numbers from the original code."""

import json

import pytest
import torch
from safetensors.torch import load_file

from imoe.checkpoint import load_weights
from imoe.config import load_config
from imoe.layers import Gate
from imoe.models.uni_perceiver.targets import TargetSet
from imoe.registry import MODELS
from imoe.solver import build_optimizer, build_schedule
from tests.models.uni_perceiver.tiny import RECIPES

pytestmark = pytest.mark.golden
RECIPE = RECIPES / 'kinetics400.py'
GATES = {'attention.gate': 'self_attn.qkv_proj', 'feed_forward.gate': 'linear1'}


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


class Case:
    """The Kinetics-400 recipe under a golden file's settings, with its weights imported from a .pth."""

    def __init__(self, folder, name, tmp_path, noise=None):
        self.info = json.loads((folder / f'uni_perceiver_{name}.json').read_text())
        self.tensors = load_file(folder / f'uni_perceiver_{name}.safetensors')
        self.settings = self.info['config_overrides']
        sizes, moe, (task,) = (self.settings[key] for key in ('MODEL', 'MOE', 'TASKS'))
        self.recipe = load_config(RECIPE).to_dict()
        experts = self.recipe['model']['moe'] | dict(num_experts=moe['NUM_EXPERTS'], noise=noise)
        section = dict(
            type='Classification',
            temperature=task['MODEL']['TEMP_NAME'].removeprefix('logit_scale_'),
            label_smoothing=task['LOSSES'].get('LABELSMOOTHING', 0.0),
            loss_weight=task['LOSSES']['LOSS_WEIGHT'],
        )
        changes = dict(
            tokenizer='bytes',  # Never read: the files give token ids.
            vocab_size=sizes['VOCAB_SIZE'],
            hidden_size=sizes['BERT']['HIDDEN_SIZE'],
            num_layers=sizes['BERT']['NUM_HIDDEN_LAYERS'],
            num_heads=sizes['BERT']['NUM_ATTENTION_HEADS'],
            ffn_hidden_size=sizes['BERT']['INTERMEDIATE_SIZE'],
            drop_path=sizes['BERT']['DROP_PATH_PROB'],
            image_size=sizes['IMG_INPUT_SIZE'],
            patch_size=sizes['PATCH_SIZE'],
            max_text_length=sizes['TOKEN_EMBED']['POSITION_MAX_LEN'],
            max_frames=sizes['VIDEO_EMBED']['MAX_FRAMES'],
            random_time_offset=sizes['VIDEO_EMBED']['POS_RANDOM'],
            visual_type=sizes['VIDEO_EMBED'].get('ADD_TYPE_EMBED', False),
            moe=experts if moe.get('MOE', True) else None,
            tasks=dict(task=section),
        )
        changes |= self.changes(section, experts, tmp_path)
        self.model = MODELS.build(self.recipe['model'] | changes)
        self.first_table = self.model.embedding.spatial_positions.clone()
        torch.save({'model': self.under('weights.')}, tmp_path / 'weights.pth')
        load_weights(self.model, tmp_path / 'weights.pth', strict=True)
        rows = zip(self['inputs.target_ids'].tolist(), self['inputs.target_lengths'].tolist(), strict=True)
        ids = [row[:length] for row, length in rows]
        if section['type'] == 'Classification':
            self.model.task().trained = TargetSet([str(row) for row in ids], ids)

    def changes(self, section, experts, tmp_path):
        """Further keys of the model. A subclass may also edit the task's section and the experts'."""
        return {}

    def __getitem__(self, name):
        return self.tensors[name]

    def under(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.tensors.items() if k.startswith(prefix)}

    def renamed(self, tensors):
        return dict(self.model.rename_weights(tensors))

    def marked(self, key):
        """True in the entries of those original tensors that the JSON lists under ``key``."""
        marks = {k: torch.full(v.shape, k in self.info[key]) for k, v in self.under('weights.').items()}
        return self.renamed(marks)

    def run(self):
        pixels = self.tensors.get('inputs.video', self.tensors.get('inputs.image'))
        batch = dict(pixels=pixels, labels=self['inputs.labels'])
        output = self.model(**batch)
        return output.losses['task'] / self.model.loss_counts(**batch)['task'], output.predictions['logits']

    def watch_gates(self):
        """Each gate's decisions, first for the input and then for the candidates."""
        seen = {}
        for name, module in self.model.named_modules():
            if isinstance(module, Gate):
                _, layer, gate = name.split('.', 2)
                calls = seen[f'{layer}.{GATES[gate]}'] = []
                module.register_forward_hook(lambda _, __, decision, calls=calls: calls.append(decision))
        return seen

    def check_routes(self, seen, prefix):
        assert 4 * len(seen) == len(self.under(prefix))
        for name, decisions in seen.items():
            for side, decision in zip(('input', 'target'), decisions, strict=True):
                assert decision.ids.tolist() == self[f'{prefix}{side}.{name}.experts'].tolist()
                close(decision.weights, self[f'{prefix}{side}.{name}.gates'])

    def check_gradients(self):
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained.items()}
        blanks = {name: torch.full_like(weight, torch.nan) for name, weight in self.under('weights.').items()}
        blanks.pop('token_embed.s_token_bias', None)  # A second name of s_token_bias.
        expected = self.renamed(blanks | self.under('grads.'))  # The file holds only some.
        for name, gradient in gradients.items():
            known = ~expected[name].isnan()
            close(gradient[known], expected[name][known])
        total = sum(gradient.abs().sum() for gradient in self.under('grads.').values())
        close(sum(expected[name].abs().nansum() for name in gradients), total)  # None of them was left out.
        close(torch.nn.utils.get_total_norm(gradients.values()), self['outputs.grad_norm'])
        idle, frozen = self.marked('no_gradient'), self.marked('frozen')
        assert not any(gradient[idle[name]].any() for name, gradient in gradients.items())
        assert {name for name, mark in frozen.items() if not mark.any()} == gradients.keys()


@pytest.mark.parametrize('name', ['video_cls', 'dense_image_cls'])
def test_states_routes_loss_and_gradients(golden_dir, tmp_path, name):
    case = Case(golden_dir, name, tmp_path)
    routes, blocks, embedded, hidden = case.watch_gates(), case.model.blocks(), [], []
    blocks[0].register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0]))
    blocks[-1].register_forward_hook(lambda _, __, output: hidden.append(output.hidden))
    loss, logits = case.run()
    loss.backward()

    close(embedded[0], case['outputs.embedded'])
    close(hidden[0], case['outputs.hidden'])
    close(hidden[1][:, 0], case['outputs.target_hidden'])
    close(logits, case['outputs.logits'])
    close(loss, case['outputs.loss'])
    case.check_routes(routes, 'outputs.route.')
    case.check_gradients()


def test_first_table_and_views(golden_dir, tmp_path):
    case = Case(golden_dir, 'video_cls', tmp_path)
    close(case.first_table, case['outputs.init_spatial_pos'])
    with torch.no_grad():
        logits = case.model.eval()(case['inputs.views']).predictions['logits']
    close(logits.exp(), case['outputs.view_probs'])


def test_gate_noise(golden_dir, tmp_path, monkeypatch):
    case = Case(golden_dir, 'video_cls', tmp_path, noise='gaussian')
    routes = case.watch_gates()
    draws = iter([case[f'inputs.noise.{side}.{name}'] for side in ('input', 'target') for name in routes])
    monkeypatch.setattr(torch, 'randn_like', lambda logits: next(draws) * logits.shape[-1])
    loss, logits = case.run()
    close(logits, case['outputs.noisy.logits'])
    close(loss, case['outputs.noisy.loss'])
    case.check_routes(routes, 'outputs.noisy.route.')


def test_updates(golden_dir, tmp_path):
    case = Case(golden_dir, 'video_cls', tmp_path)
    model, recipe, solver, rates = (
        case.model,
        case.recipe,
        case.settings['SOLVER'],
        case.settings['LR_SCHEDULER'],
    )
    changes = dict(lr=solver['BASE_LR'], weight_decay=solver['WEIGHT_DECAY'])
    optimizer = build_optimizer(model, recipe['optimizer'] | changes)
    policy = dict(
        policy=recipe['lr_config']['policy'], num_warmup_steps=rates['WARMUP'], min_lr=rates['MIN_LR']
    )
    schedule = build_schedule(policy, optimizer, solver['MAX_ITER'])
    decayed = {p for group in optimizer.param_groups if group['weight_decay'] for p in group['params']}
    expected = {name for name, mark in case.marked('decayed').items() if mark.all()}
    assert {name for name, p in model.named_parameters() if p in decayed} == expected

    for step, expected_loss in enumerate(case['outputs.steps.loss']):
        schedule.apply(step)
        optimizer.zero_grad()
        loss, _ = case.run()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), **recipe['optimizer_config']['grad_clip'])
        optimizer.step()
        close(loss, expected_loss.float())
        close(norm, case['outputs.steps.grad_norm'][step].float())
        assert optimizer.param_groups[0]['lr'] == pytest.approx(case['outputs.steps.lr'][step].item())
    final = case.renamed(case.under('outputs.steps.final.'))
    assert len(final) == len(case.under('outputs.steps.final.'))
    close({name: model.get_parameter(name).detach() for name in final}, final)


def test_rates(golden_dir):
    rates = json.loads((golden_dir / 'uni_perceiver_data.json').read_text())['lr']
    optimizer = torch.optim.SGD([torch.zeros(1)], rates['BASE_LR'])
    policy = dict(policy='WarmupCosine', num_warmup_steps=rates['WARMUP'], min_lr=rates['MIN_LR'])
    schedule = build_schedule(policy, optimizer, rates['MAX_ITER'])
    for step, rate in rates['at'].items():
        schedule.apply(int(step))
        assert optimizer.param_groups[0]['lr'] == pytest.approx(rate, rel=1e-9, abs=0)
