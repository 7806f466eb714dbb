"""Text corpora: finding and reading files, tokenising them once, and packing the tokens into rows."""

from imoe.data.text.packed import PackedText
from imoe.data.text.tokenizer import Tokenizer, load_tokenizer

__all__ = ['PackedText', 'Tokenizer', 'load_tokenizer']
