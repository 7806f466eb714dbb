"""The configs of MindFormers (github.com/mindspore-lab/mindformers) for pre-training MAE."""
