"""Read the first samples of a config's data as its run would, and draw them."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from torch import nn

from imoe.builder import data
from imoe.builder.checking import check_config
from imoe.builder.model import build_model
from imoe.builder.settings import DataSection, RunSettings
from imoe.config import Config
from imoe.data.loader import BatchSource
from imoe.errors import UserError, suggest
from imoe.parallel import World
from imoe.report.samples import Gallery
from imoe.report.templates import fill


def browse(
    config: Config | Mapping[str, Any],
    title: str,
    count: int,
    key: str | None = None,
    task: str | None = None,
) -> str:
    """A page with ``count`` samples of each dataset, or only of the data section ``key``, or of ``task``."""
    settings = check_config(config, training=False)
    sections = [section for section in settings.data_sections if key in (None, section.key)]
    if not sections:
        raise UserError(f'The config has no {key or "train_data, val_data or test_data"}.')
    tasks = [name for section in sections for name in section.tasks]
    if task is not None and task not in tasks:
        raise UserError(f'--task: the data has no task {task!r}. {suggest(task, tasks)}')
    seed = settings.seed or 0
    # It decides the tokenizer, the longest row and whether rows are packed.
    model = build_model(settings, seed, settings.layout.fewest_ranks, meta=True)
    galleries: list[Gallery] = []
    for section in sections:
        for name in section.parts:
            if task in (None, name):
                galleries += _galleries(model, settings, _alone(section, name), seed, count)
    return fill('samples.html', title=title, seed=settings.seed, galleries=galleries)


def _alone(section: DataSection, task: str | None) -> DataSection:
    """One task, read a micro-batch at a time and without workers. None of that changes its samples."""
    changes = dict(num_workers=0, pin_memory=False, global_batch_size=None, global_micro_batches=None)

    def changed(part: Any) -> Any:
        return dataclasses.replace(part, **{key: changes[key] for key in changes.keys() & vars(part)})

    return DataSection(section.key, changed(section.options), {task: changed(section.parts[task])})


def _galleries(
    model: nn.Module, settings: RunSettings, section: DataSection, seed: int, count: int
) -> Iterator[Gallery]:
    (task,) = section.parts
    key = section.key_of(task)
    if section.key == 'train_data':
        settings = dataclasses.replace(settings, train=section, gradient_accumulation_steps=1)
        source = data.build_train_loader(model, settings, seed, World())
        yield _read(source, Gallery(key, source.datasets[task], in_order=False), count)
        return
    loader = data.build_evaluator(model, section, World()).sets[task].loader
    for corpus, each in (loader.by_corpus() or {'': loader}).items():
        gallery = Gallery(f'{key}: {corpus}' if corpus else key, each.dataset, in_order=True)
        yield _read(each, gallery, min(count, each.size))


def _read(source: BatchSource, gallery: Gallery, count: int) -> Gallery:
    """Whole micro-batches are read, since padding and mixing depend on all their samples."""
    with closing(source.updates(0, count)) as updates:
        for (batch,), _, _ in updates:
            gallery.add(batch.data, batch.rows, count - len(gallery.samples))
            if len(gallery.samples) == count:
                break
    return gallery
