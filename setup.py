"""Packaging. With IMOE_BUILD_OPS=1 the native op is compiled now rather than on first use."""

import os
import re
import runpy
from pathlib import Path

from setuptools import Distribution, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext


class OpsDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        """Decides whether ``BuildOps`` runs, and whether the wheel is tagged for one platform."""
        return os.environ.get('IMOE_BUILD_OPS') == '1'


class BuildOps(build_ext):
    """Puts the libraries that first use would build into the package, where first use looks for them."""

    def run(self) -> None:
        try:
            import torch

            build = runpy.run_path('imoe/ops/build.py')
        except ImportError as error:
            raise SystemExit(
                f'IMOE_BUILD_OPS=1 needs torch and ninja installed, and pip --no-build-isolation: {error}'
            ) from error
        folder = Path('.' if self.inplace else self.build_lib, 'imoe', 'ops')
        folder.mkdir(parents=True, exist_ok=True)
        for_cuda = torch.version.cuda and (
            torch.cuda.is_available() or os.environ.get('TORCH_CUDA_ARCH_LIST')
        )
        for kind in ('cpu', 'cuda') if for_cuda else ('cpu',):
            build['compile_library'](kind, folder / build['library_name'](kind))


setup(
    name='imoe',
    version=re.findall(r"__version__ = '(.+)'", Path('imoe/__init__.py').read_text(encoding='utf-8'))[0],
    description='Hook-based training of mixture-of-experts and multimodal transformers',
    long_description=Path('README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license_expression='Apache-2.0',
    license_files=['LICENSE'],
    classifiers=[
        'Programming Language :: Python :: 3',
        'Topic :: Scientific/Engineering :: Artificial Intelligence',
        'Typing :: Typed',
    ],
    python_requires='>=3.10',
    packages=[
        *find_packages(include=['imoe', 'imoe.*']),
        'imoe.configs',
        *(f'imoe.configs.{name}' for name in find_namespace_packages('configs')),
    ],
    package_dir={'imoe': 'imoe', 'imoe.configs': 'configs'},
    package_data={'': ['py.typed', '*.css', '*.html', '*.js'], 'imoe.ops': ['csrc/*']},
    include_package_data=False,
    install_requires=[
        'torch>=2.11',  # No upper bound, and pyproject.toml builds without it: the user's torch stays.
        'av>=17.1',
        'decord>=0.6; platform_machine == "x86_64" and sys_platform == "linux"',
        'filelock>=3.12',
        'fsspec>=2025.3',
        'ftfy>=6.1',
        'huggingface_hub>=0.30',
        'jinja2>=3.1',
        'matplotlib>=3.8',
        'mmcv-lite>=2.2,<3',
        'mmengine>=0.10.7,<0.11',
        'ninja>=1.11',
        'numpy>=1.26',
        'omegaconf>=2.4,<2.5',
        'pillow>=10',
        'pyyaml>=6',
        'rich>=13',
        'safetensors>=0.5',
        'setuptools>=77',
        'tensorboard>=2.16',
        'tokenizers>=0.20',
    ],
    extras_require={
        's3': ['s3fs>=2025.3'],
        'gs': ['gcsfs>=2025.3'],
        'datasets': ['datasets>=4'],
        'dev': [
            'build',
            'datasets>=4',
            'flask',
            'flask-cors',
            'hypothesis',
            'moto[s3]',
            'mypy',
            'pycocoevalcap',
            'pytest',
            'pytest-xdist',
            'ruff',
            's3fs',
            'transformers>=5',
        ],
    },
    distclass=OpsDistribution,
    cmdclass={'build_ext': BuildOps},
    entry_points={'console_scripts': ['imoe = imoe.cli:main']},
)
