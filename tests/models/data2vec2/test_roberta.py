"""Hugging Face's RoBERTa, in both directions."""

import pytest
import torch

from imoe.checkpoint import load_weights
from imoe.errors import UserError
from imoe.models import Data2VecTextClassifier
from tests.models.data2vec2.tiny import MOE, SIZES, randomize, tiny

transformers = pytest.importorskip('transformers')


def batch(pad_id):
    ids = torch.tensor([[0, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 2], [0, 11, 2, *[pad_id] * 9]])
    return dict(input_ids=ids, attention_mask=ids != pad_id)


@pytest.fixture(scope='module')
def stored(tmp_path_factory):
    config = transformers.RobertaConfig(
        vocab_size=259,
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=20,
        type_vocab_size=1,
        layer_norm_eps=1e-5,
    )
    model, folder = (
        randomize(transformers.RobertaForMaskedLM(config), 1).eval(),
        tmp_path_factory.mktemp('hf'),
    )
    model.save_pretrained(folder)
    return folder, model.roberta


@pytest.mark.parametrize('moe', [None, MOE | dict(bias_update_rate=0)])
def test_features_match_also_when_upcycled(stored, moe):
    (folder, reference), model = stored, tiny(pad_id=1, moe=moe)
    load_weights(model, folder, ['decoder', *['*.router'] * bool(moe)], strict=True)
    torch.testing.assert_close(model.features(batch(1)['input_ids']), reference(**batch(1)).last_hidden_state)
    assert all(torch.equal(a, w) for name, a, w in model.teacher_pairs() if 'router' not in name)


@pytest.mark.parametrize('change', [dict(num_heads=4), dict(pad_id=3), dict(max_positions=19)])
def test_another_architecture_is_refused(stored, change):
    with pytest.raises(UserError, match=f'model.{next(iter(change))} is'):
        load_weights(tiny(**dict(pad_id=1) | change), stored[0])


@pytest.mark.parametrize('pad_id', [1, 257])
def test_the_exported_student_gives_the_same_features(tmp_path, pad_id):
    model, inputs = tiny(pad_id=pad_id), batch(pad_id)
    model.save_pretrained(tmp_path)
    found = transformers.AutoModel.from_pretrained(tmp_path, add_pooling_layer=False)(**inputs)
    torch.testing.assert_close(found.last_hidden_state, model.features(inputs['input_ids']))


@pytest.mark.parametrize('labels', [torch.tensor([2, 0]), torch.tensor([0.5, 3.0])])
def test_the_exported_classifier_gives_the_same_loss_and_loads_back(tmp_path, labels):
    arguments = dict(SIZES, num_classes=1 if labels.is_floating_point() else 3, dropout=0)
    model, inputs = randomize(Data2VecTextClassifier(**arguments)), batch(257)
    model.save_pretrained(tmp_path)
    found = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs, labels=labels)
    output = model(inputs['input_ids'], labels)
    torch.testing.assert_close(
        (found.logits, 2 * found.loss), (output.predictions['logits'], *output.losses.values())
    )
    again = Data2VecTextClassifier(**arguments)
    load_weights(again, tmp_path, strict=True)
    torch.testing.assert_close(again(inputs['input_ids']).predictions, output.predictions)


@pytest.mark.parametrize('change', [dict(pooling='mean'), dict(linear_probe=True), dict(norm_eps=1e-6)])
def test_what_the_format_cannot_hold_is_refused(tmp_path, change):
    with pytest.raises(UserError, match=f'model.{next(iter(change))}: '):
        Data2VecTextClassifier(num_classes=2, **SIZES, **change).save_pretrained(tmp_path / 'out')
    assert not (tmp_path / 'out').exists()


def test_experts_are_exported_only_as_their_mean(stored, tmp_path):
    (folder, reference), model = stored, tiny(pad_id=1, moe=MOE)
    load_weights(model, folder)
    with pytest.raises(UserError, match='--average-experts'):
        model.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, average_experts=True)
    found = transformers.AutoModel.from_pretrained(tmp_path)(**batch(1))
    torch.testing.assert_close(found.last_hidden_state, reference(**batch(1)).last_hidden_state)


@pytest.mark.slow
@torch.no_grad()
def test_the_released_roberta_base():
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            'FacebookAI/roberta-base', allow_patterns=['*.json', 'merges.txt', 'model.safetensors']
        )
    except OSError as error:
        pytest.skip(f'roberta-base cannot be downloaded: {error}')
    texts = ['A student predicts what its teacher makes of the whole sentence. ' * 12, 'Short.']
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(texts, padding=True, return_tensors='pt')
    model = Data2VecTextClassifier(num_classes=2).eval()
    load_weights(model, folder, ['head'], strict=True)
    expected = transformers.AutoModel.from_pretrained(folder)(**inputs).last_hidden_state
    difference = (model.features(inputs['input_ids']) - expected).abs().max()
    print(f'The largest difference is {difference:.2g}.')
    assert difference < 1e-4
