import csv
import gzip
import io
import json

import pytest
import tokenizers
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from imoe.data import LabelledSentences, LabelledText
from imoe.errors import ConfigError

PAIR = dict(text_key=['a', 'b'])


def samples(data):
    """The text of each sample, with ^ and $ for the special tokens, and its label."""
    found = []
    for row in data:
        text = bytes({256: ord('^'), 258: ord('$')}.get(i, i) for i in row['input_ids'].tolist()).decode()
        assert row['lengths'] == len(row['input_ids'])
        found.append((text, row['labels'].item()) if 'labels' in row else text)
    return found


@pytest.mark.parametrize(
    ('name', 'content'),
    [
        ('a.csv', 'text,label\n"Café, ""hot""",yes\nx; y,no\n'),
        ('a.csv', '\ufeffid;Label;Text;\r\n1;yes;"Café, ""hot""";\r\n;;;\r\n\r\n2; no; "x; y" '),
        ('a.csv', 'Reviews, 2024\n\ntext,label\n"Café, ""hot""",yes\ntext,label\nx; y,no\n'),
        ('a.csv', 'text\tlabel\nCafé, "hot"\tyes\nx; y\tno\n'.encode('utf-16')),
        ('a.tsv', 'text\tlabel\n"Café, ""hot"""\tyes\nx; y\tno\n'),
        ('a.tsv.gz', gzip.compress('text\tlabel\nCafé, "hot"\tyes\nx; y\tno\n'.encode())),
        ('a.jsonl', '{"text": "Café, \\"hot\\"", "label": "yes"}\r\n\r\n{"label": "no", "text": "x; y"}'),
    ],
)
def test_forms_of_one_table(write, name, content):
    data = LabelledText(write(name, content))
    assert samples(data) == [('^Café, "hot"$', 1), ('^x; y$', 0)]
    assert data.class_names == ['no', 'yes']


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text('aé,;|"\' \n', min_size=1).map(lambda text: f'x{text}"'), min_size=1, max_size=5),
    form=st.sampled_from([('a.csv', ','), ('a.csv', ';'), ('a.tsv', '\t')]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_wrote_is_read_back(write, texts, form, quoting):
    stream = io.StringIO()
    csv.writer(stream, delimiter=form[1], quoting=quoting).writerows(
        [('text', 'label'), *((t, 1) for t in texts)]
    )
    assert samples(LabelledText(write(form[0], stream.getvalue()))) == [(f'^{text}$', 1) for text in texts]


@pytest.mark.parametrize(
    'texts',
    [
        [('"Stop, he said.', 'It is 5" long'), ('"Yes."', 'They call it "art"')],
        [('"It opens here', 'b'), ('and closes here"', 'd')],
    ],
)
def test_the_stray_quotes_of_glue_are_text(write, texts):
    table = 'index\ta\tb\tlabel\n' + ''.join(f'7\t{a}\t{b}\t1\n' for a, b in texts)
    assert samples(LabelledText(write('a.tsv', table), **PAIR)) == [(f'^{a}$${b}$', 1) for a, b in texts]


def test_columns_by_number(write):
    cola = write('cola.tsv', 'gj04\t1\t\tGood.\ngj04\t0\t*\tBad the.\n')
    assert samples(LabelledText(cola, text_key=3, label_key=1)) == [('^Good.$', 1), ('^Bad the.$', 0)]
    titled = write('titled.csv', 'text,label\na,yes\nb,no\n')
    assert samples(LabelledText(titled, text_key=0, label_key=1, header=True)) == [('^a$', 1), ('^b$', 0)]
    assert len(LabelledText(titled, text_key=0, label_key=1, header=False)) == 3
    with pytest.raises(ConfigError, match=r'line 1: .*header=True'):
        LabelledText(titled, text_key=0, label_key=1)


def test_sentences_without_labels(write):
    data = LabelledText(write('a.txt', 'one, two\nthree, four\n'), text_key=0, label_key=None)
    assert (samples(data), data.class_names) == (['^one, two$', '^three, four$'], None)


def test_regression_and_collation(write):
    data = LabelledText(write('a.csv', 'a;b;label\nx;y;3,5\nxx;;-1e1\n'), regression=True, **PAIR)
    short = LabelledText(write('b.jsonl', '{"text": "x", "label": 2}'), regression=True)
    batch = data.collate([data[0], data[-1], short[0]])
    assert batch['input_ids'].tolist() == [
        [256, 120, 258, 258, 121, 258],
        [256, 120, 120, 258, 258, 258],
        [256, 120, 258, 257, 257, 257],
    ]
    assert batch['lengths'].tolist() == [6, 6, 3]
    torch.testing.assert_close(batch['labels'], torch.tensor([3.5, -10, 2]))
    assert data.class_names is None


@pytest.mark.parametrize('seq_len', [6, 9, 12])
def test_ids_and_truncation_equal_hugging_faces(write, bpe_file, seq_len):
    backend = tokenizers.Tokenizer.from_file(str(bpe_file))
    backend.post_processor = tokenizers.processors.RobertaProcessing(('</s>', 1), ('<s>', 0))
    backend.enable_truncation(seq_len)
    pairs = [('~' * a, '@' * b) for a in range(1, 10) for b in range(1, 10)]
    path = write('a.jsonl', '\n'.join(json.dumps(dict(a=a, b=b, label=0)) for a, b in pairs))
    for keys in (['a'], ['a', 'b']):
        found = [row['input_ids'].tolist() for row in LabelledText(path, seq_len, bpe_file, text_key=keys)]
        assert found == [backend.encode(*pair[: len(keys)]).ids for pair in pairs]


def test_validation_takes_the_classes_of_training(write):
    train = LabelledText(
        [write('1.csv', 'text,label\na,red\nb,green\n'), write('2.csv', 'label,text\nblue,c\n')]
    )
    assert (train.class_names, [label for _, label in samples(train)]) == (
        ['blue', 'green', 'red'],
        [2, 1, 0],
    )
    path = write('val.csv', 'text,label\na,Red\nb,green\n')
    val = LabelledText(path)
    before = val.fingerprint
    val.use_classes(train.class_names)
    assert (val.class_names, samples(val)) == (train.class_names, [('^a$', 2), ('^b$', 1)])
    assert before != val.fingerprint == LabelledText(path, class_names=train.class_names).fingerprint
    assert val[0]['labels'].dtype == torch.int64
    with pytest.raises(ConfigError, match=r"val\.csv, line 3: found the label 'green'"):
        val.use_classes(['blue', 'red'])


@pytest.mark.parametrize(
    ('name', 'content', 'options', 'message'),
    [
        ('a.csv', 'Text,lable\na,1\n', {}, "line 1: no column is called 'label'.*Did you mean 'lable'"),
        ('a.csv', 'text,text,label\na,b,1\n', {}, r'line 1: columns \[0, 1\]'),
        ('a.csv', 'text,label\n"a\nb",1\n\nc, d,1\n', {}, 'line 5: found 3 column'),
        ('a.csv', '1,a, b\n1,c\n', dict(text_key=1, label_key=0), 'line 2: found 2 column'),
        ('a.csv', 'text,label\na,1\n"b,1\nc,0\n', {}, 'line 3: .*quoted as a whole'),
        ('a.tsv', 'text\tlabel\na\t1\nb\n', {}, 'line 3: found 1 column'),
        ('a.tsv', 'text\tlabel\na\t1\nb\t\n', {}, 'line 3: found no label'),
        ('a.tsv', 'text\tlabel\na\t1\nb\t3.8\n', {}, "line 3: found the label '3.8'.*regression=True"),
        ('a.tsv', 'text\tlabel\na\té\nb\tÉ\n', {}, 'line 3: .*the spelling'),
        ('a.csv', 'text,label,\na,x,\nb, c,y,\n', {}, 'line 3: found 4 column'),
        ('a.csv', '0,1\na,1\nb,0\n', dict(text_key=0, label_key=1), 'line 1: .*header=True'),
        ('a.txt', 'sentence\na\n', dict(text_key=0, label_key=None), 'line 1: .*header=True'),
        ('a.tsv', 'text\tlabel\na\t1,234\n', dict(regression=True), "line 2: found the label '1,234'"),
        ('a.tsv', 'text\tlabel\na\tnan\n', dict(regression=True), "line 2: found the label 'nan'"),
        ('a.tsv', 'a\t1\n', dict(text_key=2, label_key=1), 'line 1: .*none has the number 2'),
        ('a.tsv', b'text\tlabel\n\xe9\t1\n', {}, r'not UTF-8: .*label\\n\\xe9'),
        ('a.tsv', 'text\tlabel\n', {}, 'holds no samples'),
        ('a.tsv.gz', gzip.compress(b'text\tlabel\n')[:-5], {}, 'truncated'),
        ('a.jsonl', '{"text": "a", "label": 1}\n{"text": "b"', {}, 'line 2: not valid JSON'),
        ('a.jsonl', '{"sentence": "a", "label": 1}', {}, "line 1: no field 'text'"),
        ('a.jsonl', '{"text": null, "label": 1}', {}, "line 1: field 'text' holds null"),
        ('a.jsonl', '{"text": "\\ud800", "label": 1}', {}, 'line 1: .*half of a character'),
    ],
)
def test_bad_files(write, name, content, options, message):
    with pytest.raises(ConfigError, match=f'files: .*{name}.*{message}'):
        LabelledText(write(name, content), **options)


@pytest.mark.parametrize(
    ('key', 'options'),
    [
        ('label_key', dict(label_key='text')),
        ('regression', dict(label_key=None, regression=True)),
        ('class_names', dict(regression=True, class_names=['a', 'b'])),
        ('header', dict(header=False)),
        ('header', dict(header=True)),
    ],
)
def test_arguments_without_effect(write, key, options):
    with pytest.raises(ConfigError, match=f'^{key}: '):
        LabelledText(write('a.jsonl', '{"text": "a", "label": 1}'), **options)


def test_composed_and_decomposed_accents_are_one_label(write):
    data = LabelledText(write('a.csv', 'text,label\na,été\nb,hiver\nc,e\u0301te\u0301\n'))
    assert (data.class_names, samples(data)) == (['hiver', 'été'], [('^a$', 1), ('^b$', 0), ('^c$', 1)])


@pytest.mark.parametrize('total', ['Total,1', 'TOTAL:,', 'Grand Total,"1,0"'])
@pytest.mark.parametrize('regression', [False, True])
def test_a_row_of_totals_is_left_out(write, caplog, total, regression):
    data = LabelledText(write('a.csv', f'text,label\nTotal,0\nb,1\n{total}\n'), regression=regression)
    assert samples(data) == [('^Total$', 0), ('^b$', 1)]
    assert 'line 4: left out' in caplog.text


@pytest.mark.parametrize(('name', 'delimiter'), [('a.csv', ','), ('a.tsv', '\t')])
def test_a_very_long_cell(write, name, delimiter):
    text, stream = 'one; "two"; three\n' * 10_000 + 'end', io.StringIO()
    csv.writer(stream, delimiter=delimiter).writerows([('text', 'label'), (text, 1), ('b', 0)])
    assert len(text) > 131_072
    assert list(LabelledSentences(write(name, stream.getvalue()))) == [
        dict(texts=[text], labels=1),
        dict(texts=['b'], labels=0),
    ]


def test_the_log_has_the_classes_and_names_a_contradiction(write, caplog):
    caplog.set_level('INFO', 'imoe')
    LabelledText(write('a.csv', 'text,label\na,yes\nb,no\nb,no\na,no\n'))
    assert "a.csv: 4 samples in 2 classes: 'no' (3), 'yes' (1)." in caplog.text
    assert "1 row(s) repeat a sample with another label, such as ['a']" in caplog.text


def test_parquet(tmp_path):
    parquet = pytest.importorskip('pyarrow.parquet')
    table = pytest.importorskip('pyarrow').table(dict(idx=[7, 8], text=['a', 'b'], label=[1, 0]))
    parquet.write_table(table, tmp_path / 'a.parquet')
    assert samples(LabelledText(tmp_path / 'a.parquet')) == [('^a$', 1), ('^b$', 0)]
