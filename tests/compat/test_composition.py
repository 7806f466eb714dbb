"""Bases, groups, interpolation and --set, seen through a small format made up here."""

import re

import pytest
from omegaconf import OmegaConf

from imoe.compat import translate_file, translation
from imoe.compat.bases import with_bases
from imoe.compat.groups import with_groups
from imoe.compat.interpolation import resolve
from imoe.compat.table import Format, mapped, no_effect, only
from imoe.errors import UserError
from tests.compat.checks import assert_every_mapped_key_matters

READ = ['lr', 'path', 'net.width', 'net.betas', 'twin.width']
TABLE = {
    'lr': mapped(float, 0.1, 'lr'),
    'path': mapped(str, '', 'path'),
    'net.width': mapped(int, 1, 'width'),
    'net.betas': mapped(list | None, [], 'betas'),
    'twin.width': mapped(int, 1, 'twin'),
    'TASKS.*.SIZE': mapped(int, 1, 'sizes'),
    'mode': only('graph', because='there is one mode'),
    'dead': no_effect('nothing reads it'),
    'audio': only(None, because='it is text only'),
}


def translate_toy(keys, world_size):
    sizes = [keys[f'{task}.SIZE'] for task in keys.children('TASKS')]
    return {key: keys[key] for key in READ} | {'sizes': sizes}


@pytest.fixture
def toy(monkeypatch):
    """Makes the toy format the only one, with the given key of composition."""

    def use(include_key, translate=translate_toy):
        toy_format = Format('Toy', TABLE, include_key, lambda raw: 'lr' in raw, translate)
        monkeypatch.setattr(translation, '_formats', lambda: [toy_format])

    use('defaults')
    return use


def refusal(message):
    return pytest.raises(UserError, match=re.escape(message))


def test_bases_are_relative_to_their_heir_and_lists_replace(files):
    path = files(
        x__main='base_config: [../y/a.yaml, ../y/b.yaml]\ns: {list: [3], own: 1}',
        y__a='base_config: root.yaml\ns: {a: 1, b: 1}',
        y__b='s: {b: 2}',
        y__root='s: {list: [1, 2], a: 0, root: 1}',
    )
    assert with_bases(path, 'base_config').values == {'s': dict(list=[3], a=1, b=2, root=1, own=1)}


@pytest.mark.parametrize(
    ('texts', 'message'),
    [
        (dict(a='_BASE_: b.yaml', b='_BASE_: a.yaml'), '_BASE_ goes round in a cycle'),
        (dict(a='_BASE_: bass.yaml', base=''), "a.yaml): no such config file. Did you mean 'base.yaml'?"),
        (dict(a='_BASE_: 3'), 'expected the name of a file'),
        (
            {f'f{n}': f'_BASE_: [f{n + 1}.yaml, f{n + 1}.yaml]' for n in range(30)} | {'f30': ''},
            'more than 64',
        ),
    ],
)
def test_bad_bases(files, texts, message):
    with refusal(message):
        with_bases(files(**texts), '_BASE_')


GROUPS = dict(
    net__small='width: 2',
    net__large='defaults: [small]\ndepth: 9',
    net__top='# @package _global_\nlr: 5',
    net__named='# A comment.\n# @package extra._name_\nwidth: 7',
    base='defaults: [{net: small}]\nlr: 3',
)


@pytest.mark.parametrize(
    ('defaults', 'choices', 'expected'),
    [
        ('[_self_, net: small]', {}, dict(lr=1, net=dict(width=2))),
        ('[net: small, _self_]', {}, dict(lr=1, net=dict(width=1))),
        ('[net: small]', {}, dict(lr=1, net=dict(width=1))),
        ('[_self_, net: small]', {'net': 'large'}, dict(lr=1, net=dict(width=2, depth=9))),
        ('[_self_, net: small]', {'net': None}, dict(lr=1, net=dict(width=1))),
        ('[_self_]', {'+net': 'small'}, dict(lr=1, net=dict(width=2))),
        ('[_self_, net: top]', {}, dict(lr=5, net=dict(width=1))),
        ('[_self_, net: named]', {}, dict(lr=1, net=dict(width=1), extra=dict(named=dict(width=7)))),
        ('[_self_, net@twin: small]', {}, dict(lr=1, net=dict(width=1), twin=dict(width=2))),
        ('[_self_, net/small]', {}, dict(lr=1, net=dict(width=2))),
        ('[optional net: absent, override hydra/job_logging: none]', {}, dict(lr=1, net=dict(width=1))),
        ('[base, override net: large, _self_]', {}, dict(lr=1, net=dict(width=1, depth=9))),
    ],
)
def test_groups(files, defaults, choices, expected):
    path = files(main=f'defaults: {defaults}\nlr: 1\nnet: {{width: 1}}', **GROUPS)
    document, taken = with_groups(path, choices)
    assert (document.values, taken) == (expected, set(choices))


@pytest.mark.parametrize(
    ('defaults', 'message'),
    [
        ('[net: smal]', "no such config file. Did you mean 'small.yaml'?"),
        ('[main]', 'defaults goes round in a cycle'),
        ('[net: "???"]', '--set net=NAME'),
        ('[override net: small]', 'which no defaults list names'),
        ('[[1]]', 'expected _self_'),
        ('small', 'expected a list'),
    ],
)
def test_bad_groups(files, defaults, message):
    with refusal(message):
        with_groups(files(main=f'defaults: {defaults}', **GROUPS), {})


def test_interpolation_agrees_with_omegaconf():
    values = dict(
        a=dict(n=3, near='${.n}', far='${..items[1]}', text='${a.n}x${items.0}'),
        items=[0.5, '${a.n}'],
        section='${a}',
        through='${section.near}',
        name='n',
        nested='${a.${name}}',
        escaped=r'\${a}',
        fallback='${oc.env:IMOE_NOT_SET,7}',
    )
    assert resolve(values, 1)[0] == OmegaConf.to_container(OmegaConf.create(values), resolve=True)


def test_resolvers_are_private_to_the_translation(monkeypatch):
    values = dict(
        batch='${get_global_batch_size:${int_div:7,2}}',
        rate='${multiply:0.5,${batch}}',
        path='${path_join:${env:ROOT},run}/${oc.env:ROOT}',
    )
    monkeypatch.setenv('ROOT', 'r')
    assert resolve(values, 4)[0] == dict(batch=12, rate=6.0, path='r/run/r')
    assert not OmegaConf.has_resolver('multiply') and OmegaConf.has_resolver('oc.decode')


def chain(first, template, length):
    return {'k0': first} | {f'k{n + 1}': template.replace('K', f'k{n}') for n in range(length)}


@pytest.mark.parametrize(
    ('values', 'message'),
    [
        (dict(a='${b}', b='x${a}'), 'cycle: a -> b -> a'),
        (dict(a=dict(b='${a}')), 'cycle'),
        (chain('text', '${K}${K}', 60), 'expand to more than'),
        (dict(reversed(chain('text', '${K}', 500).items())), 'too many keys'),
        (dict(a='${' * 3000), 'cannot read'),
        (dict(a='${b'), "a: cannot read '${b'"),
    ],
)
def test_bad_interpolations(values, message):
    with refusal(message):
        resolve(values, 1)


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('${env:IMOE_NOT_SET}/x', 'IMOE_NOT_SET is not set'),
        ('${oc.decode:1}', 'no resolver oc.decode'),
        ('${rl}', 'no key rl'),
        ('${multiply:ab,3}', 'multiply does not take'),
        ('${multiply:1e20,1e20}', 'multiply does not take'),
        ('???', '--set path=VALUE'),
    ],
)
def test_what_cannot_be_resolved_matters_only_where_it_is_read(toy, files, text, message):
    assert translate_file(files(a=f'lr: 1.0\ndead: "{text}"')).config['lr'] == 1
    with refusal(message):
        translate_file(files(a=f'lr: 1.0\npath: "{text}"'))


def test_set_comes_before_interpolation_and_swaps_groups(toy, files):
    path = files(
        main='defaults: [net: a]\nlr: 1.0\npath: ${net.width}-${lr}\nTASKS: [SIZE: 1, SIZE: 1]',
        net__a='width: 2',
        net__b='width: 3',
    )
    sets = ['net=b', 'lr=1e-3', '+n=6', 'TASKS[1].SIZE=${n}', 'net.betas=[0.9, 1e-2]']
    config = translate_file(path, sets).config
    assert config == {
        'lr': 0.001,
        'path': '3-0.001',
        'net.width': 3,
        'net.betas': [0.9, 0.01],
        'twin.width': 1,
        'sizes': [1, 6],
    }


@pytest.mark.parametrize(
    'text', ['/my data/#1: x', 'gs://bucket/*.json', '*.txt', '', '.', '-', 'C:\\data', 'a=b']
)
def test_set_takes_paths_as_they_are(toy, files, text):
    assert translate_file(files(a='lr: 1.0'), [f'path={text}']).config['path'] == text


@pytest.mark.parametrize(
    ('option', 'message'),
    [
        ('net.widht=2', "net.widht: unknown key in --set. Did you mean 'width'?"),
        ('+net.widht=2', "net.widht: unknown key. Did you mean 'width'?"),
        ('dead.colur=2', "Did you mean 'colour'? To add it all the same, write +dead.colur"),
        ('TASKS.1.SIZE=2', 'TASKS is a list of 1'),
        ('+lr.x=2', 'not a section'),
        ('lr=fast', "lr: found 'fast'"),
        ('lr=[1', '--set lr, line 1'),
        ('lr', 'expected KEY=VALUE'),
    ],
)
def test_bad_sets(toy, files, option, message):
    with refusal(message):
        translate_file(files(a='lr: 1.0\ndead: {colour: 1}\nTASKS: [SIZE: 1]'), [option])


def test_a_key_has_the_effect_of_those_that_mention_it(toy, files):
    path = files(a='lr: 1.0\nn: 2\ndead: ${n}\nnet: {width: "${dead}"}\nspare: 3\naside: ${spare}')
    with refusal('aside: unknown key'):
        translate_file(path)
    path = files(a='lr: 1.0\nn: 2\nm: ${n}\nnet: {width: "${m}"}\nspare: 3\ndead: ${spare}')
    report = translate_file(path, ['n=4', 'spare=4']).report
    details = {entry.key: entry.detail for entry in report.having('mapped')}
    assert details['n'] == details['m'] == 'width, through net.width'
    assert report.warnings == ['--set spare has no effect: no key with an effect mentions it.']
    assert translate_file(path, ['m=5']).config['net.width'] == 5
    assert_every_mapped_key_matters(path)


def test_setting_a_key_without_effect_warns(toy, files):
    report = translate_file(files(a='lr: 1.0'), ['dead=1', 'lr=2.0']).report
    assert report.warnings == ['--set dead has no effect: nothing reads it.']


@pytest.mark.parametrize(
    ('twin', 'option', 'widths'),
    [
        ('*net', 'net.width=5', (5, 5)),
        ('*net', 'twin.width=5', (2, 5)),
        ('{<<: *net}', 'net.width=5', (5, 5)),
        ('{<<: *net, width: 3}', 'net.width=5', (5, 3)),
    ],
)
def test_aliases_follow_their_anchor(toy, files, twin, option, widths):
    config = translate_file(files(a=f'lr: 1.0\nnet: &net {{width: 2}}\ntwin: {twin}'), [option]).config
    assert (config['net.width'], config['twin.width']) == widths


def test_python_literals_in_strings(toy, files):
    toy('_BASE_')
    path = files(
        a='_BASE_: b.yaml\nTASKS: [SIZE: "4"]\nnet: {betas: "(0.9, 0.95)"}', b="lr: '1e-3'\npath: 1/2"
    )
    config = translate_file(path).config
    assert [config[key] for key in ('lr', 'path', 'net.betas', 'sizes')] == [0.001, '1/2', [0.9, 0.95], [4]]
    assert translate_file(path, ['net.betas=None']).config['net.betas'] is None
    with refusal('b.yaml: is a base file'):
        translate_file(path.with_name('b.yaml'))


def test_a_duplicate_key_passes_only_if_it_cannot_matter(toy, files):
    (warning,) = translate_file(files(a='lr: 1.0\ndead:\n  x: 1\n  x: 2')).report.warnings
    assert 'line 4: duplicate key x' in warning
    with refusal('a.yaml, line 2: duplicate key lr, which line 1 has already'):
        translate_file(files(a='lr: 1.0\nlr: 2.0'))


def test_one_error_lists_every_key_that_is_refused(toy, files):
    with pytest.raises(UserError) as error:
        translate_file(files(a='lr: 1.0\npaht: x\naudio: 1\nmode: eager\nnet.width: 2'))
    assert [line.split(':')[0].strip() for line in str(error.value).splitlines()[1:]] == [
        'paht',
        'audio',
        'mode',
        'net.width',
    ]


def test_files_that_are_no_whole_config(toy, files):
    main = files(main='defaults: [net: a]\nlr: 1.0', net__a='width: 2', other='services: 1', empty='')
    for name, message in [('net/a', 'with --set net=a'), ('other', 'keys are services'), ('empty', 'empty.')]:
        with refusal(message):
            translate_file(main.parent / f'{name}.yaml')


def test_the_check_of_mapped_keys_finds_one_that_is_read_and_dropped(toy, files):
    path = files(a='lr: 1.0\npath: x\nmode: graph\nTASKS: [SIZE: 1]')
    assert_every_mapped_key_matters(path)
    toy('defaults', lambda keys, world_size: translate_toy(keys, world_size) | {'path': ''})
    with pytest.raises(AssertionError, match=r'path = .* changes nothing'):
        assert_every_mapped_key_matters(path)
