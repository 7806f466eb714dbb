"""Evaluate, and write what the model predicts for each sample."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from imoe.engine.evaluator import Evaluator, SampleResults
from imoe.engine.executor import Executor
from imoe.errors import UserError
from imoe.evaluation.columns import class_names_of
from imoe.evaluation.predictions import read_predictions, records
from imoe.logs import logger
from imoe.storage import atomic_write, is_url


def check_output(out: str | os.PathLike) -> None:
    """Refuse before the evaluation what could not be written after it."""
    if is_url(out):
        raise UserError(f'Cannot write {out}: predictions go to a local file.')
    path = Path(out).expanduser().absolute()
    nearest = next(each for each in (path, *path.parents) if os.path.exists(each))
    if nearest.is_dir() == (nearest == path):
        raise UserError(f'Cannot write {out}: {nearest} is {"a" if nearest == path else "no"} folder.')
    if not os.access(nearest, os.W_OK):
        raise UserError(f'Cannot write {out}: there is no permission to change {nearest}.')


def write_predictions(
    evaluator: Evaluator, executor: Executor, out: str | os.PathLike, trained: Mapping[str, Sequence[str]]
) -> dict[str, float]:
    """Return the evaluation's values. All ranks must call it.

    Args:
        trained: The class names of the run's training data, by task.
    """
    _, trial = evaluator.read_samples(executor, read_predictions, batches=1)
    _with_predictions(trial, executor)  # The whole pass may take hours.
    values, parts = evaluator.read_samples(executor, read_predictions)
    kept = _with_predictions(parts, executor)
    if left_out := {part.task for part in parts} - {part.task for part in kept}:
        listed = ', '.join(sorted(map(str, left_out)))
        logger.warning(f'{out} leaves out the tasks that predict nothing for each sample: {listed}.')

    def lines() -> Iterator[dict[str, Any]]:
        for task, corpus, dataset, batches in kept:
            origin = {key: name for key, name in dict(task=task, corpus=corpus).items() if name is not None}
            names = class_names_of(dataset), class_names_of(executor.model), trained.get(task or '', [])
            yield from (origin | record for record in records(batches, dataset, *names))

    def write() -> None:
        with (
            atomic_write(Path(out).expanduser()) as partial,
            partial.open('w', encoding='ascii') as file,
        ):
            file.writelines(json.dumps(line, default=str) + '\n' for line in lines())

    executor.world.first(write)
    logger.info(f'Wrote {sum(len(part.dataset) for part in kept):,} predictions to {out}.')
    return values


def _with_predictions(parts: Sequence[SampleResults], executor: Executor) -> list[SampleResults]:
    lacking = {part.task for part in parts if any(batch is None for batch in part.batches)}
    kept = [part for part in parts if part.task not in lacking]
    if not kept:
        raise UserError(
            f'There are no predictions to write: {type(executor.model).__name__} gives no logits, caption, '
            'number or string for each sample. A model of your own can return dict(loss=..., logits=...).'
        )
    return kept
