"""The YAML configs of Uni-Perceiver and Uni-Perceiver-MoE (Zhu et al., 2021 and 2022)."""
