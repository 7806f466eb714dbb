"""imoe: hook-based training of mixture-of-experts and multimodal transformers."""

__version__ = '0.1.0'
