from imoe.cli import main


def test_each_prompt_is_continued(imoe, trained):
    command = 'generate', trained, '--max-new-tokens', 5
    first, second = (imoe(*command, '--prompt', prompt) for prompt in ('1 and', '22 make'))
    assert imoe(*command, '--prompt', '1 and', '--prompt', '22 make') == f'{first}\n{second}'


def test_the_last_value_of_another_flag_is_used_and_the_clash_is_named(imoe, trained, capsys):
    command = ['generate', str(trained), '--max-new-tokens', '20']
    expected = imoe(*command, '--seed', 2)
    assert main([*command, '--seed', '1', '--seed=2', '--max-new-tokens', '20']) == 0
    printed = capsys.readouterr()
    assert printed.out == expected
    assert printed.err == 'warning: --seed is given more than once. 2 is used, and 1 is not.\n'


def test_a_key_that_is_overridden_twice_is_named(quickstart, capsys):
    options = ['--cfg-options', 'total_iters=777', 'seed=1', '--cfg-options', 'total_iters=888']
    assert main(['train', str(quickstart), '--dry-run', '--seed', '2', *options]) == 0
    printed = capsys.readouterr()
    assert '888' in printed.out and '777' not in printed.out
    assert "--cfg-options total_iters is given more than once. '888' is used, and '777' is not" in printed.err
    assert 'seed is set twice' in printed.err
