"""Run one ``imoe`` command or doctest of the manual. pages.py supplies ``JOB``."""

import doctest
import os
import sys

import torch

from imoe.cli import main


def run(folder, output, argv, example):
    with output.open('w') as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.chdir(folder)
    torch.set_num_threads(1)
    if example is None:
        return main(argv)
    sys.path.insert(0, '')  # As in an interactive interpreter.
    test = doctest.DocTestParser().get_doctest(example, {}, 'tutorial', None, 0)
    return doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test).failed


if __name__ == '__main__':
    sys.exit(run(**globals()['JOB']))
