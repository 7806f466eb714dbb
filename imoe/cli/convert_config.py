"""Write another project's config as one of imoe's, and account for each of its keys."""

import argparse
import os
from pathlib import Path

from imoe.cli.options import add_config_arguments, naming_origins, plan_config, write_output
from imoe.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(
        parser, "a config of MMEngine, Uni-Perceiver, MindFormers, MLPerf's MoE benchmark or fairseq"
    )
    parser.add_argument(
        '-o', '--output', metavar='OUT', help='(<config name>.py, or <config name>_imoe.py for MMEngine)'
    )
    parser.add_argument('--force', action='store_true', help='replace OUT if it exists')
    parser.add_argument(
        '--world-size', type=int, metavar='N', help='the processes that will run it (the fewest that can)'
    )


def run(args: argparse.Namespace) -> None:
    from imoe.compat.reader import is_yaml
    from imoe.compat.writer import write_source

    if args.world_size is not None and args.world_size < 1:
        raise UserError(f'--world-size: found {args.world_size}, expected 1 or more.')
    name = Path(args.config).stem + ('' if is_yaml(args.config) else '_imoe')
    output = Path(args.output or f'{name}.py').expanduser()
    if output.suffix != '.py':
        raise UserError(f'--output: found {output}, expected a file name that ends in .py.')
    config, foreign = plan_config(args)
    if foreign is None:
        raise UserError(f"{args.config}: is one of imoe's own configs, and needs no converting.")
    from imoe.builder.checking import check_config

    with naming_origins(foreign):
        check_config(config, training=config.get('train_data') is not None)
    source = write_source(config.to_dict(), f'{foreign.origin()}.', foreign.translation.report.notes())
    if os.path.exists(output) and not args.force:
        raise UserError(f'{output} exists. Choose another name with -o, or add --force to replace it.')
    write_output(output, source)
    print(f'{foreign.report()}\nWrote {output}')
