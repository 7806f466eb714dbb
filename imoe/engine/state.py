"""What a checkpoint holds of a Runner, and how a Runner continues from it."""

from typing import Any

from imoe.checkpoint import Checkpoint, Contents
from imoe.config.dump import differences, to_plain
from imoe.data import Loader
from imoe.data.mixture import Mixture
from imoe.engine.hooks.ema import EMAHook
from imoe.engine.runner import Runner
from imoe.errors import ConfigError, UserError

_LOCATIONS = ('work_dir', 'resume_from', 'custom_imports')


def capture(runner: Runner) -> Contents:
    """Everything that an exact resume needs. Random state is not among it: it follows from the counters."""
    averaging = sorted((h for h in runner.hooks if isinstance(h, EMAHook)), key=lambda hook: hook.evaluate)
    run = {
        'iter': runner.iter,
        'position': runner.position,
        'seed': runner.seed,
        'data': _data(runner),
        'val_metrics': runner.val_metrics,
        'average': averaging[-1].name if averaging else None,
    }
    state = {
        'run': run,
        'config': to_plain(runner.cfg.to_dict()),
        'hooks': _hook_states(runner, per_rank=False),
    }
    return Contents(runner.model, runner.optimizer, state, _hook_states(runner, per_rank=True))


def restore(runner: Runner, checkpoint: Checkpoint) -> None:
    """Load ``checkpoint``, and say what has changed since it was written."""
    _refuse_other_optimizer(runner, checkpoint)
    checkpoint.load_model(runner.model)
    checkpoint.load_optimizer(runner.model, runner.optimizer)
    shared = _hook_states(runner, per_rank=False)
    state = checkpoint.state(like={'hooks': shared})
    runner.iter, runner.position = saved_position(checkpoint, runner.loader)
    runner.logger.info(f'Resuming from {checkpoint.path}, after iteration {runner.iter}.')
    if runner.iter >= runner.total_iters:
        runner.logger.info('The run is complete. To go on, raise total_iters or total_epochs.')
    runner.val_metrics = state['run']['val_metrics']
    _compare_data(runner, state['run']['data'])
    if isinstance(runner.loader, Mixture):
        runner.loader.seek(runner.iter, state['run']['data'].get('positions', {}))
    elif runner.loader.stream is not None:
        runner.loader.stream.seek(runner.position, state['run']['data'].get('stream'))
    old, new = (
        {key: value for key, value in config.items() if key not in _LOCATIONS}
        for config in (state['config'], to_plain(runner.cfg.to_dict()))
    )
    for line in differences(old, new):
        runner.logger.warning(f'Changed since the checkpoint: {line}')

    saved = state['hooks'] | (checkpoint.rank_state() or {})
    for hook in runner.hooks:
        if hook.name in saved:
            hook.load_state_dict(saved.pop(hook.name))
        elif hook.name in shared or hook.per_rank:
            runner.logger.warning(f'The checkpoint has no state for {hook.name} here, so it starts afresh.')
    for name in saved:
        runner.logger.warning(f'The checkpoint has state for {name}, which is not among the hooks.')


def saved_position(checkpoint: Checkpoint, loader: Loader | Mixture) -> tuple[int, int]:
    """The updates done, and the position in ``loader``. Between epochs the data's size may change."""
    run = checkpoint.state(at='run')
    size = run['data']['size']
    if size == loader.size or not loader.by_epoch:
        return run['iter'], run['position']
    epochs, offset = divmod(run['position'], size)
    if offset:
        raise UserError(
            f'train_data.dataset: has {loader.size} samples, but the checkpoint lies in the middle of an '
            f'epoch of {size}. Restore the data, or start a new run with load_from.'
        )
    return run['iter'], epochs * loader.size


def _refuse_other_optimizer(runner: Runner, checkpoint: Checkpoint) -> None:
    old, new = (
        (config.get('optimizer') or {}).get('type')
        for config in (checkpoint.state(at='config'), to_plain(runner.cfg.to_dict()))
    )
    if old != new:
        raise ConfigError(
            'optimizer.type',
            f'found {new!r}, but {checkpoint.path} holds the state of {old!r}. To change the optimizer, '
            'start a new run from these weights with --load-from.',
        )


def _hook_states(runner: Runner, per_rank: bool) -> dict[str, Any]:
    states = {hook.name: hook.state_dict() for hook in runner.hooks if hook.per_rank == per_rank}
    return {name: state for name, state in states.items() if state}


def _data(runner: Runner) -> dict[str, Any]:
    loader = runner.loader
    if isinstance(loader, Mixture):
        return {'size': loader.size, 'positions': loader.positions, 'mixture': _mixture(loader)}
    return {
        'size': loader.size,
        'fingerprint': getattr(loader.dataset, 'fingerprint', None),
        'global_batch_size': loader.global_batch_size,
        **({} if loader.stream is None else {'stream': loader.stream.progress()}),
    }


def _mixture(mixture: Mixture) -> dict[str, Any]:
    """All that decides which samples an update gets."""
    facts = {
        'tasks': list(mixture.sources),
        'sampling': mixture.sampling,
        'together': mixture.together,
        'micro-batches an update': mixture.slots,
    }
    for task, (dataset, batch_size, weight, shuffle) in mixture.sources.items():
        own: dict[str, Any] = dict(
            batch_size=batch_size, weight=weight, shuffle=shuffle, samples=len(dataset)
        )
        own['fingerprint'] = getattr(dataset, 'fingerprint', None)
        facts |= {f'{task}/{name}': value for name, value in own.items()}
    return facts


def _compare_data(runner: Runner, old: dict[str, Any]) -> None:
    new = _data(runner)
    if 'mixture' in old or 'mixture' in new:
        then, now = (data.get('mixture', {'tasks': []}) for data in (old, new))
        if changes := [f'{k} was {then[k]} and is {now[k]}' for k in now if k in then and then[k] != now[k]]:
            runner.logger.warning(
                f'The mix of tasks has changed since the checkpoint: {"; ".join(changes)}. Each task goes on '
                'where it stopped, but the run will differ from an unbroken one.'
            )
        return
    if (old['size'], old['fingerprint']) != (new['size'], new['fingerprint']):
        runner.logger.warning(
            f'The training data has changed since the checkpoint ({old["size"]} samples then, {new["size"]} '
            'now), so the run will differ from an unbroken one.'
        )
    if old['global_batch_size'] != new['global_batch_size']:
        runner.logger.warning(
            f'The global batch size was {old["global_batch_size"]} and is now {new["global_batch_size"]}. '
            'The data goes on where it stopped, but the updates will differ from those of an unbroken run.'
        )
