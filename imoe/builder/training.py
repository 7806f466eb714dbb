"""Build a Runner that starts or continues the run of a config."""

import copy
import os
import secrets
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from imoe.arguments import option_name
from imoe.builder.assembly import assemble
from imoe.builder.checking import as_config, check_config
from imoe.builder.moved import follow_move, warn_of_shared_mirror
from imoe.builder.ready import recorded
from imoe.builder.remote import Mirror, check_urls, with_local_weights
from imoe.builder.restarts import is_restart, note_launch
from imoe.builder.settings import RunSettings
from imoe.builder.work_dir import claiming, rewritten_records, work_dir_of, write_config
from imoe.builder.world import joining_world
from imoe.checkpoint import Checkpoint, CheckpointStore
from imoe.checkpoint.remote import fetch_checkpoint
from imoe.config import Config
from imoe.engine import Runner
from imoe.engine.state import begin_history, restore
from imoe.errors import ConfigError
from imoe.logs import logger, logging_to_file
from imoe.parallel import World
from imoe.parallel.joining import finish_start
from imoe.storage import is_url

_Resume = bool | str | os.PathLike


def build_runner(config: Config | Mapping[str, Any], resume: _Resume = False) -> Runner:
    """Check the config, claim its work directory and build everything. ``train()`` then does the run.

    Args:
        config: From ``imoe.config.load_config``, or a plain dict.
        resume: True continues from the newest whole checkpoint in the work directory or its mirror, if
            there is one. A path or URL continues from that checkpoint. Both take precedence over
            ``resume_from``.
    """
    config = as_config(config)
    resume = resume or config.get('resume_from') is True
    config = follow_move(config) if resume else config
    settings = check_config(config)
    check_urls(settings)
    if is_url(settings.work_dir):
        raise ConfigError('work_dir', 'must be a local folder. checkpoint_config.mirror takes a URL.')
    work_dir = work_dir_of(config)
    with ExitStack() as resources:
        world = resources.enter_context(joining_world(settings))
        world.first(lambda: resources.enter_context(claiming(work_dir)))
        store = CheckpointStore(work_dir / 'checkpoints')
        if world.first(lambda: is_restart(work_dir)):
            resume = True
        if store.exists() and not (resume or settings.resume_from):
            advice = _advice('Add {} to continue it, or choose another {}.')
            raise ConfigError('work_dir', f'{work_dir} holds the checkpoints of an earlier run. {advice}')
        if world.rank == 0:
            resources.enter_context(logging_to_file(work_dir / 'train.log'))
        mirror = None
        if settings.mirror:
            mirror = resources.enter_context(closing(Mirror(settings.mirror, work_dir)))
            if resume:
                warn_of_shared_mirror(work_dir, settings.mirror)
        if settings.tuned_only:  # Even a resumed run reads load_from then.
            settings = with_local_weights(settings, world)
        checkpoint = _find_checkpoint(store, resume, settings, mirror, world)
        if not checkpoint:
            settings = with_local_weights(settings, world)

        seed = settings.seed
        if seed is None:
            seed = checkpoint.state(at='run')['seed'] if checkpoint else world.gather(secrets.randbits(31))[0]
        resolved = Config(recorded(config.to_dict()) | {'work_dir': str(work_dir), 'seed': seed})
        runner = assemble(settings, resolved, world, checkpoint, resources)
        begin_history(runner)
        aside = None
        if checkpoint:
            restore(runner, checkpoint)
            aside = store.set_aside_after(checkpoint.iteration, rewritten_records(work_dir))
        if mirror:
            world.first(lambda: mirror.claim(runner.iter))
        _record_config(runner, resolved, continues=bool(checkpoint) and not aside)
        world.first(lambda: note_launch(work_dir))
        finish_start(world)
        runner.resources.push(resources.pop_all())
    return runner


def _record_config(runner: Runner, config: Config, continues: bool) -> None:
    """A run that continues in its directory keeps its ``config.py`` until the new settings have trained."""
    given = copy.deepcopy(config)  # Hooks may change ``runner.cfg``.

    def write() -> None:
        runner.world.first(lambda: write_config(runner.work_dir, given, runner._history))

    if continues and runner.world.first((runner.work_dir / 'config.py').exists):
        runner._after_first_update.append(write)
    else:
        write()


def _advice(template: str) -> str:
    return template.format(option_name('--resume'), option_name('--work-dir'))


def _find_checkpoint(
    store: CheckpointStore, resume: _Resume, settings: RunSettings, mirror: Mirror | None, world: World
) -> Checkpoint | None:
    base = settings.base_path
    given = settings.resume_from if isinstance(resume, bool) else resume
    path = None if given is True else given
    if mirror:
        path = world.first(lambda: mirror.pull(resume is True, path))
    if resume is True and (newest := store.newest(base)):
        return newest
    if path is None:
        if resume:
            places = f'{store.directory}{" or its mirror" if mirror else ""}'
            logger.info(f'There is no checkpoint in {places} yet, so the run starts afresh.')
        return None
    local = world.each(lambda: fetch_checkpoint(str(path))) if is_url(path) else Path(path).expanduser()
    checkpoint = Checkpoint(local, base=base)
    if store.exists() and store.directory.resolve() not in checkpoint.path.resolve().parents:
        problem = f'{store.directory} holds other checkpoints than the one to resume from, {checkpoint.path}.'
        advice = _advice('Use {} alone to continue them, or another {}.')
        raise ConfigError('work_dir', f'{problem} {advice}')
    return checkpoint
