"""Build a Runner that starts or continues the run of a config."""

import dataclasses
import logging
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from imoe import ops
from imoe.builder import data, model
from imoe.builder.checking import as_config, check_config
from imoe.builder.hooks import build_hooks, hooks_for_model
from imoe.builder.rates import scaled_optimizer
from imoe.builder.remote import Mirror, check_urls, with_local_weights
from imoe.builder.restarts import is_restart, note_launch
from imoe.builder.tasks import check_tasks
from imoe.builder.work_dir import claiming, copy_records, write_config
from imoe.builder.world import joining_world
from imoe.checkpoint import Checkpoint, CheckpointStore
from imoe.checkpoint.ranks import Ranks
from imoe.checkpoint.remote import fetch_checkpoint
from imoe.config import Config
from imoe.config.settings import Settings
from imoe.data import Loader
from imoe.data.mixture import Mixture
from imoe.engine import Runner
from imoe.engine.hooks import CheckpointHook
from imoe.engine.hooks.teacher import has_teacher, start_teacher
from imoe.engine.state import restore, saved_position
from imoe.errors import ConfigError
from imoe.layers import count_parameters
from imoe.logs import log_to_console, logging_to_file
from imoe.parallel import World
from imoe.seeding import seed_all
from imoe.solver import build_optimizer, plan_groups
from imoe.storage import is_url

logger = logging.getLogger('imoe')


def build_runner(config: Config | Mapping[str, Any], resume: bool | str | os.PathLike = False) -> Runner:
    """Check the config, claim its work directory and build everything. ``train()`` then does the run.

    Args:
        config: From ``imoe.config.load_config``, or a plain dict.
        resume: True continues from the newest whole checkpoint in the work directory or its mirror, if
            there is one. A path or URL continues from that checkpoint. Both take precedence over
            ``resume_from``.
    """
    config = as_config(config)
    settings = check_config(config)
    check_urls(settings)
    if is_url(settings.work_dir):
        raise ConfigError('work_dir', 'must be a local folder. checkpoint_config.mirror takes a URL.')
    saving = settings.checkpoint_config or {}
    work_dir = Path(settings.work_dir or Path('work_dirs', Path(config.filename or 'run').stem)).expanduser()
    with ExitStack() as resources:
        world = resources.enter_context(joining_world(settings))
        log_to_console(settings.log_level if world.rank == 0 else 'ERROR')
        ranks = Ranks()
        ranks.first(lambda: resources.enter_context(claiming(work_dir)))
        store = CheckpointStore(work_dir / 'checkpoints')
        if ranks.first(lambda: is_restart(work_dir)):
            resume = True
        if store.exists() and not (resume or settings.resume_from):
            raise ConfigError('work_dir', f'{work_dir} holds the checkpoints of an earlier run. {_WAYS_ON}')
        if world.rank == 0:
            resources.enter_context(logging_to_file(work_dir / 'train.log'))
        mirror = Mirror(saving['mirror'], work_dir) if saving.get('mirror') else None
        if saving.get('tuned_only'):  # Even a resumed run reads load_from then.
            settings = with_local_weights(settings)
        checkpoint = _find_checkpoint(store, resume, settings, mirror)
        if not checkpoint:
            settings = with_local_weights(settings)

        seed = settings.seed
        if seed is None:
            seed = checkpoint.state(at='run')['seed'] if checkpoint else world.gather(secrets.randbits(31))[0]
        resolved = Config(config.to_dict() | {'work_dir': str(work_dir), 'seed': seed})
        runner = _assemble(settings, resolved, world, checkpoint)
        if checkpoint:
            restore(runner, checkpoint)
            if (aside := store.set_aside_after(checkpoint.iteration)) and world.rank == 0:
                copy_records(work_dir, aside)
        if mirror:
            ranks.first(lambda: mirror.claim(runner.iter))
        ranks.first(lambda: write_config(work_dir, resolved))
        ranks.first(lambda: note_launch(work_dir))
        runner.resources.push(resources.pop_all())
    return runner


_WAYS_ON = 'Add --resume to continue it, or choose another --work-dir.'


def _find_checkpoint(
    store: CheckpointStore, resume: bool | str | os.PathLike, settings: Settings, mirror: Mirror | None
) -> Checkpoint | None:
    base = model.base_path(settings)
    path = settings.resume_from if isinstance(resume, bool) else resume
    if mirror:
        path = Ranks().first(lambda: mirror.pull(resume is True, path))
    if resume is True and (newest := store.newest(base)):
        return newest
    if path is None:
        if resume:
            places = f'{store.directory}{" or its mirror" if mirror else ""}'
            logger.info(f'There is no checkpoint in {places} yet, so the run starts afresh.')
        return None
    local = Ranks().each(lambda: fetch_checkpoint(str(path))) if is_url(path) else Path(path).expanduser()
    checkpoint = Checkpoint(local, base=base)
    if store.exists() and store.directory.resolve() not in checkpoint.path.resolve().parents:
        problem = f'{store.directory} holds other checkpoints than the one to resume from, {checkpoint.path}.'
        raise ConfigError(
            'work_dir', f'{problem} Use --resume alone to continue them, or another --work-dir.'
        )
    return checkpoint


def _assemble(settings: Settings, config: Config, world: World, checkpoint: Checkpoint | None) -> Runner:
    solver = scaled_optimizer(settings, world.data_ranks)
    network = model.construct_model(settings, config.seed)
    world.layout.check_model(network)
    check_tasks(network, settings, world.layout, world.size)
    groups = plan_groups(network, solver)  # On the whole model, before any of it is sharded.
    total, active = count_parameters(network)

    seed_all(config.seed, 'data')
    loader = data.build_train_loader(settings, config.seed, world)
    data.check_vocabulary(network, data.datasets_of(loader), 'train_data')
    evaluator = None
    if key := data.validation_key(settings):
        evaluator = data.build_evaluator(settings, key, world)
        data.check_vocabulary(network, data.datasets_of(evaluator), key)
    data.bind_datasets(network, data.datasets_of(loader), data.datasets_of(evaluator))
    if isinstance(loader, Mixture):  # A task leaves the parameters of the others without a gradient.
        settings = dataclasses.replace(settings, find_unused_parameters=True)

    for_model = hooks_for_model(network)
    executor = model.place_model(network, settings, config.seed, world)
    model.warn_if_slow(executor.dtype, world.device)
    report = None if checkpoint else model.load_initial_weights(executor.model, settings)
    if checkpoint and settings.load_from is not None and not checkpoint.base():
        logger.info('The run is resumed, so load_from is not read again.')
    tuned_only = (settings.checkpoint_config or {}).get('tuned_only')
    base = model.base_weights(executor.model, checkpoint or report) if tuned_only else None
    if not checkpoint and has_teacher(executor.model):
        start_teacher(executor.model, set(report.loaded if report else ()))

    iters, epochs = settings.length()
    if epochs and isinstance(loader, Loader):
        done, position = saved_position(checkpoint, loader) if checkpoint else (0, 0)
        iters = done + loader.count_updates(position, epochs)
    assert iters is not None
    if unused := (settings.total_epochs if settings.by_iter else settings.total_iters or settings.max_iter):
        ignored = 'total_epochs' if settings.by_iter else 'total_iters'
        logger.warning(f'{ignored}={unused} has no effect, since by_iter is {settings.by_iter}.')
    logger.info(f'work_dir: {config.work_dir}, seed: {config.seed}, device: {world.device}')
    logger.info(f'layout: {world.layout.describe(world.size)}, {torch.get_num_threads()} threads each')
    logger.info(f'model: {type(network).__name__}, {total:,} parameters, {active:,} active')
    logger.info(f'data: {loader.size:,} samples, {loader.global_batch_size} an update, {iters:,} updates')
    if isinstance(loader, Mixture):
        for task, source in loader.sources.items():
            share = f'{loader.shares[task]:.1%} of the micro-batches'
            logger.info(
                f'task {task}: {len(source.dataset):,} samples, {source.batch_size} at a time, {share}'
            )
    if settings.auto_scale_lr:
        logger.info(f'rate: {solver["lr"]:g}, scaled to that batch size')
    logger.info(f'ops: {ops.backend(world.device)}')

    seed_all(config.seed, 'hooks')
    optimizer = build_optimizer(executor.model, solver, groups=groups)
    if after_update := getattr(executor.model, 'after_update', None):
        optimizer.register_step_post_hook(lambda *_: after_update())
    hooks = build_hooks(settings, loader.accumulation, for_model)
    for hook in hooks:
        if isinstance(hook, CheckpointHook):
            hook.base = base
    return Runner(
        executor,
        optimizer,
        loader,
        hooks,
        total_iters=iters,
        work_dir=Path(config.work_dir),
        evaluator=evaluator,
        seed=config.seed,
        cfg=config,
    )
