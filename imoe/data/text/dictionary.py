"""fairseq's ``dict.txt``."""

from dataclasses import dataclass
from pathlib import Path

from imoe.data.text import definitions
from imoe.data.text.tokenizer import Tokenizer
from imoe.errors import UserError, bad_line
from imoe.storage.reading import read_text

BOS, PAD, EOS, UNKNOWN = range(4)

_IMPLICIT = ('<s>', '<pad>', '</s>', '<unk>')
_OVERWRITE = ' #fairseq:overwrite'


@dataclass(frozen=True)
class Dictionary:
    """Four implicit symbols, then one for each line of the file, then ``<mask>`` unless it is among them.

    Attributes:
        ids: The id of each symbol, without an added ``<mask>``.
        size: The number of ids that data may hold.
    """

    path: Path
    ids: dict[str, int]
    size: int

    @classmethod
    def read(cls, path: Path) -> 'Dictionary':
        ids = {symbol: index for index, symbol in enumerate(_IMPLICIT)}
        size = len(ids)
        for number, line in enumerate(map(str.rstrip, read_text(path).split('\n')), 1):
            if not line:
                continue
            symbol, _, count = line.removesuffix(_OVERWRITE).rpartition(' ')
            if not (symbol and count.isdecimal()):
                raise bad_line(path, number, line, 'expected a symbol, a space and a count')
            if symbol in ids and not line.endswith(_OVERWRITE):
                raise UserError(
                    f'{path}, line {number}: {symbol!r} already has the id {ids[symbol]}. '
                    f'To give it a new one, end the line in {_OVERWRITE!r}.'
                )
            ids[symbol] = size
            size += 1
        if size == len(_IMPLICIT):
            raise UserError(f'{path} holds no symbols.')
        return cls(path, ids, size)

    @property
    def vocab_size(self) -> int:
        return self.size + ('<mask>' not in self.ids)

    def word_tokenizer(self) -> Tokenizer:
        """Splits at white space and looks each word up, as fairseq's binariser does."""
        definition = definitions.of_words(self.ids, unknown='<unk>')
        return Tokenizer(definition, dict(bos_token='<s>', pad_token='<pad>', eos_token='</s>'))
