import pytest
import torch

from imoe.data import LabelledSentences, LabelledText
from imoe.errors import ConfigError
from imoe.evaluation import F1, Accuracy, Matthews

HEADER = 'index\tsentence1\tsentence2\tlabel\n'
ROWS = '0\t"He left\tHe said "no"\tentailment\n1\t"Rain"\tSun"\tnot_entailment\n2\tA\tB\tentailment\n'
NAMES = ['not_entailment', 'entailment']


@pytest.mark.parametrize(
    ('text', 'options'),
    [
        (HEADER + ROWS, dict(text_key=['sentence1', 'sentence2'])),
        (HEADER + ROWS, dict(text_key=[1, 2], label_key=3, header=True)),
        (ROWS, dict(text_key=[1, 2], label_key=3)),
    ],
)
def test_glue_files_keep_their_quotes_and_suit_its_metrics(write, text, options):
    data = LabelledSentences(write('dev.tsv', text), class_names=NAMES, **options)
    batch = data.collate(list(data))
    assert batch['texts'] == [['"He left', 'He said "no"'], ['"Rain"', 'Sun"'], ['A', 'B']]
    assert batch['labels'].tolist() == [1, 0, 1]
    predictions, values = dict(logits=torch.eye(2)[[1, 0, 0]]), {}
    for metric in (Accuracy(), F1(), Matthews()):
        values |= metric.compute([metric.collect(predictions, batch)])
    assert values == pytest.approx(dict(accuracy=2 / 3, f1=2 / 3, matthews=0.5))


def test_a_header_is_not_taken_for_a_sample(write):
    with pytest.raises(ConfigError, match='Set header=True'):
        LabelledSentences(write('dev.tsv', HEADER + ROWS), [1, 2], 3)


def test_a_share_of_each_class(write):
    rows = ''.join(f'{n}\t{"b" if n < 10 else "a"}\n' for n in range(40))
    path = write('train.tsv', 'text\tlabel\n' + rows)
    data = LabelledSentences(path, fraction=0.2)
    assert [(int(s['texts'][0]) < 10, s['labels']) for s in data] == [(True, 1)] * 3 + [(False, 0)] * 7
    data.use_classes(['b', 'a'])
    assert [sample['labels'] for sample in data] == [0] * 3 + [1] * 7
    encoded = [bytes(sample['input_ids'][1:-1].tolist()) for sample in LabelledText(path, fraction=0.2)]
    assert encoded == [sample['texts'][0].encode() for sample in data]
