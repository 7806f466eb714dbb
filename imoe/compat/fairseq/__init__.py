"""The Hydra configs of fairseq (github.com/facebookresearch/fairseq) for data2vec 2.0 on text."""
