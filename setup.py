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
    package_data={'': ['py.typed', '*.css', '*.html', '*.js', '*.sh'], 'imoe.ops': ['csrc/*']},
    include_package_data=False,
    # Each range ends before the first major version that is untested. tests/test_requirements.py checks that.
    install_requires=[
        'torch>=2.11',  # No upper bound, and pyproject.toml builds without it: the user's torch stays.
        'av>=17.1,<19',
        'backports.zstd>=1.0,<2; python_version < "3.14"',
        'decord>=0.6,<1; platform_machine == "x86_64" and sys_platform == "linux"',
        'filelock>=3.12,<5',
        'fsspec>=2025.3,<2027',
        'ftfy>=6.1,<7',
        'huggingface_hub>=0.30,<3',
        'jinja2>=3.1.6,<4',  # Chat templates can escape the sandbox of earlier ones.
        'markupsafe>=2,<4',
        'matplotlib>=3.8,<4',
        'mmcv-lite>=2.2,<3',
        'mmengine>=0.10.7,<0.11',
        'ninja>=1.11,<2',
        'numpy>=1.26,<3',
        'omegaconf>=2.4,<2.5',
        'opencv-python>=4,<6',
        'pillow>=10,<14',
        'pyyaml>=6,<7',
        'rich>=13,<16',
        'safetensors>=0.5,<1',
        'setuptools>=77,<85',
        'tensorboard>=2.16,<3',
        'tokenizers>=0.20,<2',
    ],
    extras_require={
        's3': ['s3fs>=2025.3,<2027'],
        'gs': ['gcsfs>=2025.3,<2027'],
        'datasets': ['datasets>=4,<6'],
        'parquet': ['pyarrow>=15,<28'],
        'transformers': ['transformers>=5.27,<6'],
        'eval': ['lm-eval>=0.4.13,<1'],
        'wandb': ['wandb>=0.32,<1'],
        'mlflow': ['alembic<2', 'mlflow-skinny>=3,<4', 'sqlalchemy>=2,<3'],
        'dev': [
            'alembic<2',
            'build<2',
            'datasets>=4,<6',
            'flask<4',
            'flask-cors<7',
            'gguf<1',
            'hypothesis<7',
            'lm-eval>=0.4.13,<1',
            'mlflow-skinny>=3,<4',
            'moto[s3]<6',
            'mypy<3',
            'peft>=0.22,<1',
            'pyarrow>=15,<28',
            'pycocoevalcap<2',
            'pytest<10',
            'pytest-xdist<4',
            'ruff<1',
            's3fs>=2025.3,<2027',
            'sqlalchemy>=2,<3',
            'transformers>=5.27,<6',
            'triton>=3.6,<4; sys_platform == "linux"',  # A CUDA build of torch brings its own.
            'wandb>=0.32,<1',
            'zstandard<1',
        ],
    },
    distclass=OpsDistribution,
    cmdclass={'build_ext': BuildOps},
    entry_points={'console_scripts': ['imoe = imoe.cli:main']},
)
