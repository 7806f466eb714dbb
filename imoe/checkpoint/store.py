"""A run's ``checkpoints`` folder: saving, pruning and finding the newest."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from imoe.checkpoint import folder
from imoe.checkpoint.contents import Contents, gather_dicts
from imoe.checkpoint.manifest import DamagedError, Manifest, NewerFormatError
from imoe.checkpoint.reader import Checkpoint, listed
from imoe.checkpoint.writer import Plan, make_plan
from imoe.errors import ConfigError, RunError, UserError
from imoe.logs import logger
from imoe.parallel.world import World, current_world, world_for_thread
from imoe.storage import atomic_write, sync


class CheckpointStore:
    """Saves checkpoints so that no kill and no failed write loses the last good one.

    Only one run at a time may use a folder; the caller sees to that.

    Args:
        directory: The folder, which all ranks must share. The first save creates it.
        keep: How many whole ``iter_N`` to keep, or None for all. ``best`` is kept besides.

    Attributes:
        on_saved: Called once a save is whole, in the thread that wrote it.
    """

    def __init__(self, directory: str | os.PathLike[str], keep: int | None = None) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise ConfigError('keep', f'found {keep!r}. Accepted: an integer of at least 1, or None for all.')
        self.directory = Path(directory)
        self.keep = keep
        self.on_saved: Callable[[], None] = lambda: None
        self._thread: threading.Thread | None = None
        self._thread_world: World | None = None
        self._failure: BaseException | None = None
        self._whole: dict[Path, Any] = {}  # Spares pruning from reading the same checkpoints at every save.
        self._warned: set[str] = set()

    def save(
        self,
        iteration: int,
        contents: Contents,
        *,
        periodic: bool = True,
        best: bool = False,
        background: bool = False,
    ) -> None:
        """Writes a checkpoint, after waiting for any earlier background save.

        Args:
            iteration: The number of iterations done.
            contents: What to save.
            periodic: Write ``iter_N``, and then prune.
            best: Write ``best``, before ``iter_N``.
            background: Return as soon as the contents are checked and copied to main memory.

        Raises:
            RunError: The weights or the optimizer state are not finite, or a write failed.
            UserError: The contents have a value that cannot be stored.
        """
        if type(iteration) is not int or iteration < 0:
            raise ConfigError('iteration', f'found {iteration!r}. Accepted: an integer of at least 0.')
        self.wait()
        names = [folder.BEST] * best + [f'iter_{iteration}'] * periodic
        if not names:
            return
        world = current_world()
        if contents.base:
            contents = dataclasses.replace(contents, base=contents.base.seen_from(self.directory))
        plan = make_plan(contents, world)
        conflicts = sorted(set(plan.conflicts) - self._warned)
        if conflicts and world.rank == 0:
            self._warned.update(conflicts)
            logger.warning("Saving the lowest rank's value where ranks differ: %s.", listed(conflicts))
        if not background:
            self._write(names, iteration, plan, world)
            return

        world.each(plan.detach)
        thread_world = self._thread_world = self._thread_world or world_for_thread(world)

        def work() -> None:
            try:
                self._write(names, iteration, plan, thread_world)
            except BaseException as error:
                self._failure = error

        # A lone process finishes its save before it exits. One of several must not wait for dead peers.
        self._thread = threading.Thread(target=work, name='imoe-checkpoint', daemon=world.size > 1)
        self._thread.start()

    def wait(self) -> None:
        """Waits for a background save, and raises its failure."""
        if self._thread is not None:
            self._thread.join()
            self._thread = None
            failure, self._failure = self._failure, None
            if failure is not None:
                raise failure

    def poll(self) -> None:
        """Raises the failure of a background save that has ended, and never waits for the disk.

        While a save is under way this is one small collective, so that all ranks raise in the same call.
        """
        if self._thread is not None and not any(current_world().gather(self._thread.is_alive())):
            self.wait()

    def exists(self) -> bool:
        """Whether there is any checkpoint, whole or not."""
        self.wait()
        return current_world().first(lambda: bool(folder.checkpoints(self.directory)))

    def newest(self, base: str | os.PathLike[str] | None = None) -> Checkpoint | None:
        """The newest whole checkpoint, ``best`` included, or None if there never was one.

        Args:
            base: As for ``Checkpoint``.

        Raises:
            UserError: All are damaged, or a later release wrote the newest.
        """
        self.wait()
        current_world().first(self._recover)
        return Checkpoint(self.directory, base=base) if self.exists() else None

    def set_aside_after(self, iteration: int, records: Iterable[Path] = ()) -> Path | None:
        """Moves checkpoints later than ``iteration`` into a subfolder, and returns it if there were any.

        Those of the files ``records`` that exist are copied there first, so that no kill parts the two.
        """
        self.wait()

        def move() -> Path | None:
            self._recover()
            later = [
                path for at, path in folder.newest_first(self.directory) if at is not None and at > iteration
            ]
            if not later:
                return None
            stem = f'set_aside_after_iter_{iteration}'
            choices = (self.directory / (stem if n == 1 else f'{stem}_{n}') for n in itertools.count(1))
            aside = next(choice for choice in choices if not choice.exists())
            with _writing(aside):
                aside.mkdir()
                for record in filter(Path.exists, records):
                    with atomic_write(aside / record.name) as partial:
                        shutil.copyfile(record, partial)
                for path in reversed(later):  # The newest goes last, so a kill leaves it the newest.
                    path.rename(aside / path.name)
                sync(aside)
                sync(self.directory)
            logger.warning('Moved %s to %s.', listed(path.name for path in reversed(later)), aside)
            return aside

        return current_world().first(move)

    def _recover(self) -> None:
        with _writing(self.directory):
            folder.recover(self.directory)

    def _write(self, names: list[str], iteration: int, plan: Plan, world: World) -> None:
        for name in names:
            try:
                self._write_one(self.directory / name, iteration, plan, world)
            except (RunError, UserError):  # All ranks have these, and have stopped writing.
                with contextlib.suppress(RunError):
                    world.first(self._recover)
                raise
        if self.keep is not None and names[-1] != folder.BEST:
            self._prune(iteration, self.keep, world)
        self.on_saved()

    def _write_one(self, path: Path, iteration: int, plan: Plan, world: World) -> None:
        partial = folder.partial(path)

        @_writing(path)
        def begin() -> None:
            if not self.directory.is_dir():
                self.directory.mkdir(parents=True)
                sync(self.directory.parent)
            folder.recover(self.directory)
            with contextlib.suppress(DamagedError):
                Manifest.read(path)  # Refuses to replace the checkpoint of a later release.
            partial.mkdir()

        @_writing(path)
        def write() -> dict[str, dict[str, int]]:
            if not partial.is_dir():
                raise RunError(f'Rank {world.rank} cannot see {partial}: all ranks must share that folder.')
            return plan.write(partial)

        @_writing(path)
        def finish() -> Any:
            manifest.check(partial, manifest.files, read=False)
            manifest.write(partial)
            folder.publish(path)
            return _stamp(path)

        world.first(begin)
        files = gather_dicts(world.each(write), world)
        manifest = Manifest(iteration, world.size, dict(sorted(files.items())))
        self._whole[path] = world.first(finish)

    def _prune(self, iteration: int, keep: int, world: World) -> None:
        """Removes what is older than the newest ``keep`` whole checkpoints up to ``iteration``."""
        names = world.first(lambda: list(folder.checkpoints(self.directory).keys() - {folder.BEST}))
        older = sorted((name for name in names if folder.number(name) < iteration), key=folder.number)
        wanted = keep - 1
        while 0 < wanted < len(older):
            wanted -= self._is_whole(self.directory / older.pop(), world)
        if wanted:
            return
        for name in older:
            self._whole.pop(self.directory / name, None)
            world.first(functools.partial(_discard, self.directory / name))

    def _is_whole(self, path: Path, world: World) -> bool:
        stamp = world.first(lambda: _stamp(path))
        if stamp is None or stamp != self._whole.get(path):
            try:
                manifest = world.first(lambda: Manifest.read(path))
                manifest.verify(path, world, manifest.files)
            except (DamagedError, NewerFormatError):
                return False
            self._whole[path] = stamp
        return True


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, MemoryError, DamagedError) as error:
        raise RunError(f'Cannot write {path}: {error}. Earlier checkpoints are untouched.') from error


def _stamp(path: Path) -> Any:
    """Changes whenever a file of the checkpoint is written to, replaced or deleted."""
    try:
        stats = {file.name: file.stat() for file in path.iterdir()}
    except OSError:
        return None
    return {name: (stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in stats.items()}


def _discard(path: Path) -> None:
    try:
        with contextlib.suppress(DamagedError):
            Manifest.read(path)
        folder.remove(path)
    except NewerFormatError:
        pass
    except OSError as error:  # The new checkpoint is safe, so this is no reason to end the run.
        logger.warning('Cannot remove the old checkpoint %s: %s', path, error)
