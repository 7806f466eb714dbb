"""What the commands say about a config that had to be translated."""

import re
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from imoe.compat import Translation
from imoe.compat.reader import is_yaml
from imoe.compat.tree import within
from imoe.errors import ConfigError
from imoe.storage import atomic_write


@dataclass(frozen=True)
class Foreign:
    """A translation, and what it was made from."""

    translation: Translation
    path: str
    sets: list[str]
    cfg_options: list[str]
    world_size: int

    def origin(self) -> str:
        options = {'--set': self.sets, '--cfg-options': self.cfg_options}
        changes = ' '.join(shlex.join([flag, *values]) for flag, values in options.items() if values)
        processes = 'one process' if self.world_size == 1 else f'{self.world_size} processes'
        text = f'Translated from {self.path} ({self.translation.format}) for {processes}'
        return f'{text}, with {changes}' if changes else text

    def report(self) -> str:
        return f'{self.origin()}: {self.translation.report.tally()}.\n\n{self.translation.report}\n'

    def around(self, plan: str) -> str:
        """The report's notes, then the plan and what it rests on."""
        report = self.translation.report
        heading = (
            f'{self.origin()}: {report.tally()}.\n'
            '`imoe convert-config` lists what becomes of each key, and a run keeps that in translation.txt.'
        )
        assumed = [f'{"assumed:":<12}{line}' for line in report.notes().get('Assumptions', [])]
        parts = [heading, replace(report, assumptions=[])._summary(), '\n'.join([plan, *assumed])]
        return '\n\n'.join(filter(None, parts))

    def save(self, work_dir: Path) -> str:
        """Keep the report with the run, and sum it up in a line."""
        path, report = work_dir / 'translation.txt', self.translation.report
        with atomic_write(path) as partial:
            partial.write_text(self.report(), encoding='utf-8', errors='backslashreplace')
        differences = f'differences from the original: {len(set(report.differences))}'
        return f'{self.translation.format} config: {report.tally()}, {differences}. See {path}'

    def explain(self, error: ConfigError) -> ConfigError:
        """``error`` is about a native key, which the user has never seen. Add the file's keys behind it."""
        given = [option.partition('=')[0] for option in self.cfg_options]
        option = '--set' if is_yaml(self.path) else '--cfg-options'
        own = [f'{entry.key}.' for entry in self.translation.report.entries if option == '--set']
        for key in given:
            refused = 'unknown key' in error.problem and f'{key}.'.startswith(f'{error.key}.')
            if refused and any(name.startswith(f'{key}.') for name in own):
                return ConfigError(
                    key, f"is a key of {self.path}, so use --set. --cfg-options takes imoe's keys."
                )
        if any(f'{error.key}.'.startswith(f'{key}.') for key in given):
            return error
        mapped = [entry for entry in self.translation.report.having('mapped') if not entry.fixed]
        quoted = [
            e.key for e in mapped if isinstance(e.value, str) and '/' in e.value and e.value in str(error)
        ]
        keys = quoted or [entry.key for entry in mapped if error.key in re.findall(r'[\w.]+', entry.detail)]
        if not keys and option != '--set':  # MMEngine's sections are passed on whole.
            keys = [entry.key for entry in mapped if within(error.key.partition('[')[0], entry.detail)]
        if not keys:
            return error
        origin = f'In {self.path}, see {", ".join(keys[:4])} ({option}).'
        return ConfigError(error.key, f'{error.problem}\n{origin}')
