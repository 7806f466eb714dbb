"""The arguments by which a command takes a config."""

import argparse
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from imoe.config import Config


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('config', metavar='CONFIG', help='a Python config file')
    parser.add_argument(
        '--cfg-options',
        nargs='+',
        action='extend',
        default=[],
        metavar='KEY=VALUE',
        help='override config keys, such as optimizer.lr=1e-3 or "optimizer.betas=[0.9,0.99]"',
    )


def read_config(args: argparse.Namespace, **flags: Any) -> 'Config':
    """The config with its overrides. A misspelt top-level key is refused before torch is imported."""
    from imoe.config import load_config
    from imoe.config.merging import parse_override
    from imoe.config.settings import Settings

    overrides = dict(map(parse_override, args.cfg_options))
    config = load_config(args.config, overrides | {key: v for key, v in flags.items() if v is not None})
    Settings.of(config.to_dict())
    return config
