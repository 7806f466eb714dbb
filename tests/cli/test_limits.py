"""A size past its limit gets status 2 and its key, and every size of a built-in class has a limit."""

import inspect
import json
import re
import shutil
import typing
from typing import Annotated

import pytest

from imoe import registry
from imoe.arguments import NonNegativeInt, PositiveFloat, PositiveInt, check_value, construct, parameters_of
from imoe.config.settings import DistSettings
from imoe.errors import ConfigError
from tests.toys import records, train

LIMIT = 'which is the limit'


@pytest.mark.parametrize('flags', [[], ['--dry-run']], ids=['train', 'dry run'])
@pytest.mark.parametrize(
    ('family', 'key', 'value'),
    [
        ('moe_lm', 'model.moe.num_experts', 10**7),
        ('moe_lm', 'model.hidden_size', 10**20),
        ('moe_lm', 'model.num_layers', 10**7),
        ('moe_lm', 'train_data.dataset.seq_len', 10**9),
        ('moe_lm', 'train_data.batch_size', 10**9),
        ('moe_lm', 'train_data.global_batch_size', 2**30),
        ('moe_lm', 'gradient_accumulation_steps', 10**9),
        ('moe_lm', 'val_data.num_workers', 10**6),
        ('moe_lm', 'parallel.expert', 10**9),
        ('mae', 'model.decoder_num_layers', 10**7),
        ('data2vec2', 'model.decoder.num_layers', 10**7),
        ('uni_perceiver', 'model.moe.num_experts', 10**7),
    ],
)
def test_a_size_past_its_limit(imoe, tmp_path, tiny, family, key, value, flags):
    options = tiny if family == 'moe_lm' else ['--cfg-options']
    command = ['train', f'{family}/quickstart', '--work-dir', tmp_path, *flags, *options, f'{key}={value}']
    message = imoe(*command, status=2)
    assert f'error: {key}: ' in message and LIMIT in message


@pytest.mark.parametrize('value', ['inf', 'nan', '1e60'])
@pytest.mark.parametrize('key', ['model.init_std', 'model.moe.aux_loss_coef', 'optimizer.lr'])
def test_a_factor_is_finite(imoe, key, value):
    message = imoe('train', 'moe_lm/quickstart', '--dry-run', '--cfg-options', f'{key}={value}', status=2)
    assert message.startswith('error: ' + key.partition('.')[0]) and str(float(value)) in message


def test_sizes_that_are_each_allowed_may_be_too_much_together(imoe, tmp_path, tiny):
    sizes = [f'model.{key}={2**20}' for key in ('hidden_size', 'ffn_hidden_size', 'moe.num_experts')]
    message = imoe('train', 'moe_lm/quickstart', '--work-dir', tmp_path, *tiny, *sizes, status=2)
    assert 'error: model: ran out of memory' in message


def test_the_other_commands(imoe, quickstart, tiny, trained):
    message = imoe('test', quickstart, trained, *tiny, f'model.num_layers={10**7}', status=2)
    assert 'model.num_layers: found 10000000' in message
    message = imoe('generate', trained, '--max-new-tokens', 10**9, status=2)
    assert '--max-new-tokens: found 1000000000' in message
    message = imoe('train', quickstart, '--dry-run', '--world-size', 10**9, status=2)
    assert '--world-size' in message and '131,072' in message


@pytest.fixture(scope='module')
def exported(tmp_path_factory, trained):
    from imoe import load_model

    folder = tmp_path_factory.mktemp('exported')
    load_model(trained).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ('changes', 'problem'),
    [
        (dict(num_hidden_layers=10**7), LIMIT),
        (dict(num_local_experts=10**7), LIMIT),
        (dict(hidden_size=10**20), LIMIT),
        (dict(hidden_size=2**20, intermediate_size=2**20, num_local_experts=2**10), 'its weights'),
        (dict(hidden_size=2**20, intermediate_size=2**20, num_local_experts=2**20), 'ran out of memory'),
    ],
)
def test_a_hugging_face_folder_with_such_sizes(imoe, tmp_path, exported, changes, problem):
    folder = shutil.copytree(exported, tmp_path / 'model')
    config = json.loads((folder / 'config.json').read_text())
    (folder / 'config.json').write_text(json.dumps(config | changes))
    message = imoe('generate', folder, status=2)
    assert str(folder) in message and problem in message


def test_a_hugging_face_config_that_is_too_deep(imoe, tmp_path):
    (tmp_path / 'config.json').write_text('{"a":' * 100_000 + '1' + '}' * 100_000)
    assert 'config.json' in imoe('generate', tmp_path, status=2)


@pytest.mark.parametrize(
    'huge',
    [
        dict(train_data__batch_size=10**20, val_data__batch_size=10**20),
        pytest.param(
            dict(train_data__batch_size=11, gradient_accumulation_steps=10**9, train_data__num_workers=1),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_by_epoch_a_huge_batch_is_the_whole_dataset(tmp_path, huge):
    train(tmp_path / 'huge', total_epochs=2, **huge)
    train(tmp_path / 'whole', total_epochs=2, train_data__batch_size=22)
    found, expected = ([line['loss'] for line in records(tmp_path / name)] for name in ('huge', 'whole'))
    assert len(found) == 4 and found == pytest.approx(expected)


def test_what_costs_no_memory_has_no_limit():
    def own(tokens: PositiveInt, seed: NonNegativeInt, bound: PositiveFloat):
        return tokens, seed, bound

    arguments = dict(tokens=10**15, seed=2**128, bound=float('inf'))
    assert construct(own, arguments, 'own') == tuple(arguments.values())
    assert DistSettings(timeout=float('inf')).timeout == 10**9


# Counts of iterations, seeds, columns, colours, upper bounds, and what a class holds to another argument.
FREE = re.compile(
    r'.*(period|seed|iters|_id|top_k|groups|top_layers|layers|max_length|max_steps|max_documents|max_unreadable)'
    r'|.*_key|patience|start|begin|end|positive|min_capacity|background|fill'
)


def integer_arguments(target, owner):
    """Each argument that takes an integer, also inside lists and nested sections."""
    for name, parameter in parameters_of(target)[0].items():
        pending = [parameter.annotation]
        while pending:
            annotation = pending.pop()
            members = typing.get_args(annotation)
            if annotation is int or (typing.get_origin(annotation) is Annotated and members[0] is int):
                yield f'{owner}.{name}', annotation
            elif 'arguments_of' in getattr(annotation, '__qualname__', ''):
                nested = inspect.getclosurevars(annotation).nonlocals['target']
                yield from integer_arguments(nested, f'{owner}.{name}')
            else:
                pending += members


def accepts(annotation, value):
    try:
        check_value(value, annotation, 'key')
    except ConfigError:
        return False
    return True


def test_every_size_of_a_built_in_class_has_a_limit():
    arguments = []
    for name in 'MODELS', 'TASKS', 'DATASETS', 'TRANSFORMS', 'METRICS', 'HOOKS':
        classes = getattr(registry, name)
        classes.import_from_location()
        for cls in classes.module_dict.values():
            if cls.__module__.startswith('imoe.'):
                arguments += integer_arguments(cls, cls.__name__)
    unbounded = {key for key, annotation in arguments if accepts(annotation, 10**12)}
    assert 'MoELM.moe.num_experts' in dict(arguments).keys() - unbounded
    unbounded -= {'LabelledText.seq_len', 'MoELM.max_positions'}  # They only cut or refuse longer rows.
    # A window beyond the row's length has no effect, and num_layers bounds the layers' numbers.
    unbounded -= {'MoELM.sliding_window', 'MoELM.layers_without_rope'}
    # The size of a task's data bounds these.
    unbounded -= {'LMEvalHook.batch_size', 'LMEvalHook.limit', 'LMEvalHook.num_fewshot'}
    assert sorted(key for key in unbounded if not FREE.fullmatch(key.rpartition('.')[2])) == []
