"""The Hydra config of MLPerf Training's Mixtral benchmark (github.com/mlcommons/training)."""
