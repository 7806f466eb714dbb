"""Masked autoencoders (He et al., 2022), and the classifier that their encoder becomes."""

from imoe.models.mae import weights  # noqa: F401 (it registers the weight adapters)
from imoe.models.mae.autoencoder import MAE
from imoe.models.mae.classifier import ViTClassifier

__all__ = ['MAE', 'ViTClassifier']
