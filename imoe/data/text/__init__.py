"""Text corpora: finding and reading files, tokenising them once, and packing the tokens into rows."""

from imoe.data.text.blocks import TextBlocks
from imoe.data.text.labelled import LabelledSentences, LabelledText
from imoe.data.text.packed import PackedText
from imoe.data.text.passages import Passages
from imoe.data.text.streamed import StreamedText
from imoe.data.text.tokenizer import Tokenizer, load_tokenizer

__all__ = [
    'LabelledSentences',
    'LabelledText',
    'PackedText',
    'Passages',
    'StreamedText',
    'TextBlocks',
    'Tokenizer',
    'load_tokenizer',
]
