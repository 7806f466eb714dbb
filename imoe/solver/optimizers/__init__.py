"""The optimizers that torch lacks. They take plain tensors and shards alike."""

from imoe.solver.optimizers import adam, muon, trust_ratio  # noqa: F401 (they register)
