"""Packaging. With IMOE_BUILD_OPS=1 the native op is compiled now rather than on first use."""

from setuptools import find_packages, setup

setup(
    name='imoe',
    version='0.1.0',
    description='Hook-based training of mixture-of-experts and multimodal transformers',
    python_requires='>=3.10',
    packages=find_packages(include=['imoe', 'imoe.*']),
    package_data={'imoe': ['py.typed'], 'imoe.ops': ['csrc/*']},
    install_requires=[
        'torch>=2.11',
        'filelock>=3.12',
        'huggingface_hub>=0.30',
        'mmengine>=0.10.7,<0.11',
        'ninja>=1.11',
        'numpy>=1.26',
        'rich>=13',
        'safetensors>=0.5',
        'setuptools>=77',
        'tensorboard>=2.16',
        'tokenizers>=0.20',
    ],
    extras_require={'dev': ['build', 'hypothesis', 'mypy', 'pytest', 'pytest-xdist', 'ruff', 'transformers>=5']},
    entry_points={'console_scripts': ['imoe = imoe.cli:main']},
)
