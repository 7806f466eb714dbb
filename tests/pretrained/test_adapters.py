"""What generic code gives every weight adapter: hub names, ``Predictor``, slices, and streamed exports."""

import hashlib
import json
import random
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import imoe
from benchmarks.resume import DrawCounter
from imoe.builder import build_runner
from imoe.checkpoint import load_weights
from imoe.checkpoint.part import Part
from imoe.cli import main
from imoe.data import load_tokenizer
from imoe.errors import UserError
from imoe.models import MAE, Data2VecTextClassifier, MoELM, ViTClassifier
from imoe.parallel.initialization import Initializer
from imoe.pretrained import WeightAdapter, folders, load_pretrained, save_pretrained
from imoe.pretrained.names import to_own_names, to_stored_names
from imoe.registry import ADAPTERS, MODELS
from tests.parallel.runs import lm_config, on_ranks, train_all
from tests.released.make import STORED, STRIPES
from tests.storage.hub import serving_the_hub
from tests.toys import toy_config

SIZES = dict(hidden_size=16, num_layers=2, num_heads=2, ffn_hidden_size=24)
VISION = dict(SIZES, image_size=8, patch_size=4)
DECODER = dict(decoder_hidden_size=8, decoder_num_layers=1, decoder_num_heads=2, decoder_ffn_hidden_size=8)
FAMILIES = {
    'mixtral': lambda: MoELM(259, num_kv_heads=2, moe=dict(num_experts=4, top_k=2), **SIZES),
    'vit_mae': lambda: MAE(**VISION, **DECODER),
    'vit': lambda: ViTClassifier(3, pool='class', **VISION),
    'beit': lambda: ViTClassifier(3, pool='mean', **VISION),
    'roberta': lambda: Data2VecTextClassifier(num_classes=3, vocab_size=50, max_positions=9, **SIZES),
}


def tensors_of(model):
    """RoBERTa's format lacks the row of the position table that is never read."""
    state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    return {
        name: value[1:] if name == 'embedding.positions.weight' else value for name, value in state.items()
    }


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves ``tmp_path / 'repo'`` on the loopback interface, and gives the list of the files sent."""
    from huggingface_hub import constants

    sent, commit = [], '1' * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            files = {file.name: file.read_bytes() for file in (tmp_path / 'repo').iterdir()}
            name = self.path.partition('?')[0].rpartition('/')[2]
            if '/resolve/' in self.path:
                body = files[name]
                sent.append(name)
            elif '/tree/' in self.path:
                tree = [dict(type='file', path=name, size=len(files[name]), oid=name) for name in files]
                body = json.dumps(tree).encode()
            else:
                siblings = [dict(rfilename=name) for name in files]
                body = json.dumps(dict(id='org/name', sha=commit, siblings=siblings)).encode()
            self.send_response(200)
            self.send_header('Content-Length', len(body))
            self.send_header('ETag', hashlib.sha1(body).hexdigest())
            self.send_header('X-Repo-Commit', commit)
            self.end_headers()
            if self.command != 'HEAD':
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(('127.0.0.1', 0), Hub) as server, serving_the_hub(server, monkeypatch):
        monkeypatch.setattr(constants, 'HF_HUB_CACHE', str(tmp_path / 'hub'))
        yield sent


@pytest.mark.parametrize('model_type', FAMILIES)
def test_every_family_comes_from_the_hub_without_a_random_draw(hub, tmp_path, model_type):
    source, model = FAMILIES[model_type](), FAMILIES[model_type]()
    source.save_pretrained(tmp_path / 'repo', '20KB')
    assert json.loads((tmp_path / 'repo/config.json').read_text())['model_type'] == model_type
    load_weights(model, 'hub:org/name', strict=True)
    with DrawCounter() as draws:
        rebuilt = imoe.Predictor('hub:org/name', device='cpu').model
    assert draws.count == 0
    assert type(rebuilt) is type(source)
    for found in model, rebuilt:
        assert_close(tensors_of(found), tensors_of(source), rtol=0, atol=0)


def test_no_weights_are_downloaded_for_another_model(hub, tmp_path):
    FAMILIES['vit']().save_pretrained(tmp_path / 'repo')
    for model_type, message in ('mixtral', "'vit', which MoELM cannot read"), ('beit', 'model.pool'):
        with pytest.raises(UserError, match=message):
            load_weights(FAMILIES[model_type](), 'hub:org/name')
    assert set(hub) == {'config.json'}


def test_a_hub_name_generates_with_its_tokenizer(hub, tmp_path):
    model = FAMILIES['mixtral']()
    save_pretrained(model, tmp_path / 'repo', tokenizer=load_tokenizer('bytes'))
    expected = model.generate(torch.tensor([list(b'ab')]), 4, temperature=0)[0].tolist()
    found = imoe.Predictor('hub:org/name', device='cpu').generate('ab', 4, temperature=0)
    assert found == load_tokenizer('bytes').decode(expected)


@pytest.mark.parametrize('older', [False, True])
def test_a_classifier_folder_labels_a_file_as_transformers_does(tmp_path, older):
    transformers = pytest.importorskip('transformers')
    model = FAMILIES['vit']()
    model.class_names = ['ant', 'bee', 'cat']
    nn.init.normal_(model.head.weight)
    model.save_pretrained(tmp_path)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(13, 21, 3), dtype=np.uint8))
    image.save(tmp_path / 'image.png')
    with pytest.raises(UserError, match=r'has no preprocessor_config\.json'):
        imoe.Predictor(tmp_path).predict(tmp_path / 'image.png')
    transformers.ViTImageProcessorPil(size=dict(height=8, width=8)).save_pretrained(tmp_path)
    if older:
        (tmp_path / 'preprocessor_config.json').write_text('{"size": 8, "image_std": [0.2, 0.3, 0.4]}')
    processor = transformers.ViTImageProcessorPil.from_pretrained(tmp_path)
    logits = transformers.ViTForImageClassification.from_pretrained(tmp_path)(
        **processor(image, return_tensors='pt')
    ).logits
    answer = imoe.Predictor(tmp_path, device='cpu').predict(tmp_path / 'image.png')
    expected = dict(zip(model.class_names, logits[0].softmax(0).tolist(), strict=True))
    assert dict(zip(*answer.values(), strict=True)) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize('family', ['UniPerceiver', 'ViTClassifier'])
def test_an_export_on_the_hub_labels_a_file_as_its_checkpoint_does(hub, tmp_path, family):
    checkpoint, file = STORED / 'uni_perceiver/checkpoint', tmp_path / 'image.png'
    if family == 'ViTClassifier':
        checkpoint = tmp_path / 'run'
        model = dict(type=family, num_classes=4, pool='class', **VISION)
        train_all([toy_config(checkpoint, model=model, train_data=STRIPES, val_data=None, total_iters=1)])
    Image.fromarray(np.random.default_rng(0).integers(256, size=(11, 9, 3), dtype=np.uint8)).save(file)
    assert not main(['export', str(checkpoint), str(tmp_path / 'repo'), '--max-shard-size', '10KB'])
    expected = imoe.Predictor(checkpoint, device='cpu')
    with DrawCounter() as draws:
        found = imoe.Predictor('hub:org/name', device='cpu')
    assert draws.count == 0
    answers = [dict(zip(*each.predict(file).values(), strict=True)) for each in (found, expected)]
    assert answers[0] == pytest.approx(answers[1], abs=1e-6)
    for weight in found.model.parameters():
        nn.init.zeros_(weight)
    load_weights(found.model, 'hub:org/name', strict=True)
    assert_close(tensors_of(found.model), tensors_of(expected.model), rtol=0, atol=0)


def test_a_repeated_key_is_refused(tmp_path):
    FAMILIES['mixtral']().save_pretrained(tmp_path)
    file = tmp_path / 'config.json'
    file.write_text(file.read_text().replace('{', '{"rope_theta": 10,', 1))
    with pytest.raises(UserError, match=r'config\.json.*rope_theta'):
        load_pretrained(tmp_path)


@pytest.mark.parametrize('seed', range(10))
def test_any_slice_survives_the_table_of_names(seed):
    rng = random.Random(seed)
    table = {'a.{}.up': ('x.{}.e.{}.gate', 'x.{}.e.{}.up'), 'a.{}.down': 'x.{}.e.{}.down', 'b': ('k', 'v')}
    experts, layer = rng.randint(1, 12), rng.randint(0, 12)
    shapes = {f'a.{layer}.up': (experts, 2, 3, 4), f'a.{layer}.down': (experts, 3), 'b.w': (2, 5), 'bb': (3,)}
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    stored = to_stored_names(table, tensors)
    assert torch.equal(stored[f'x.{layer}.e.{experts - 1}.up'][...], tensors[f'a.{layer}.up'][-1, 1])
    again = to_own_names(table, dict(rng.sample(sorted(stored.items()), len(stored))))
    assert again.keys() == tensors.keys()
    for name, tensor in tensors.items():
        index = tuple(slice(*sorted(rng.choices(range(size + 1), k=2))) for size in tensor.shape)
        assert torch.equal(again[name][index], tensor[index])
    del stored[f'x.{layer}.e.0.gate']
    with pytest.raises(UserError, match=r'e\.0\.gate is missing'):
        to_own_names(table, stored)


class Scaled(nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
        self.width = width
        self.register_buffer('scale', torch.arange(width), persistent=False)


@ADAPTERS.register_module('scaled', force=True)
class ScaledAdapter(WeightAdapter):
    model_class = Scaled
    config_keys = {'width': 'n_embd'}  # noqa: RUF012
    names = {'weight': 'proj.w'}  # noqa: RUF012


def test_a_users_adapter_needs_only_tables(tmp_path):
    model = Scaled(3)
    save_pretrained(model, tmp_path)
    assert load_file(tmp_path / 'model.safetensors').keys() == {'proj.w', 'bias'}
    loaded = load_pretrained(tmp_path)
    assert_close((loaded.state_dict(), loaded.scale), (model.state_dict(), model.scale))
    with pytest.raises(UserError, match=r'n_embd=3, but model\.width is 4'):
        load_weights(Scaled(4), tmp_path)
    model.weight.data[0, 0] = 1e5
    with pytest.raises(UserError, match=r'proj\.w has values that are too large'):
        save_pretrained(model, tmp_path, dtype=torch.float16)


def mixtral_config(work_dir, **changes):
    """Mixtral's format has no selection bias."""
    config = lm_config(work_dir, **{'custom_hooks': [], **changes})
    del config['model']['moe']['bias_update_rate']
    return config


@pytest.fixture(scope='module')
def run(tmp_path_factory):
    """A finished run with an average of its weights, and its ``export``."""
    folder = tmp_path_factory.mktemp('run')
    train_all([mixtral_config(folder, total_iters=2, custom_hooks=[dict(type='EMAHook', decay=0.5)])])
    imoe.load_model(folder).save_pretrained(folder / 'export')
    return folder


@pytest.mark.parametrize('ema', [False, True])
def test_an_export_reads_each_weight_once_and_no_stack_of_experts_whole(run, tmp_path, ema):
    model = imoe.load_model(run, ema=ema)
    model.bfloat16().save_pretrained(tmp_path / 'expected')
    with (
        mock.patch.object(Part, '_read_block', autospec=True, side_effect=Part._read_block) as read,
        mock.patch.object(Initializer, 'fill', side_effect=AssertionError('The model is materialized.')),
    ):
        assert not main(['export', str(run), str(tmp_path / 'found'), '--dtype', 'bf16', *['--ema'] * ema])
    blocks = [call.args[-1] for call in read.call_args_list if call.args[-1].dtype == torch.float32]
    assert sum(block.numel() for block in blocks) == sum(weight.numel() for weight in model.parameters())
    assert all(block.squeeze().ndim <= 2 for block in blocks)
    for file in 'config.json', 'model.safetensors':
        assert (tmp_path / 'found' / file).read_bytes() == (tmp_path / 'expected' / file).read_bytes()


def test_dtype_applies_to_a_single_file_and_to_a_folded_one(run, tmp_path):
    file = str(tmp_path / 'weights.safetensors')
    assert not main(['export', str(run), file, '--dtype', 'float16'])
    assert_close(load_file(file), dict(imoe.load_model(run).half().state_dict()), rtol=0, atol=0)
    assert not main(['export', str(STORED / 'uni_perceiver/checkpoint'), file, '--fold', '--dtype', 'bf16'])
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.bfloat16}
    assert imoe.Predictor(file, device='cpu').predict(torch.rand(3, 8, 8))['classes']


def test_a_save_pretrained_of_the_users_own_is_still_called(run, tmp_path, monkeypatch):
    class Annotated(MoELM):
        def save_pretrained(self, folder, max_shard_size, **config):
            super().save_pretrained(folder, max_shard_size, total=self.head.weight.sum().item())

    monkeypatch.setitem(MODELS.module_dict, 'MoELM', Annotated)
    assert not main(['export', str(run), str(tmp_path)])
    total = json.loads((tmp_path / 'config.json').read_text())['total']
    assert total == imoe.load_model(run).head.weight.sum().item()


def load_and_count(folder, run, layouts):
    whole = imoe.pretrained.load_pretrained(run / 'export').state_dict()
    for index, layout in enumerate(layouts):
        pieces = []

        def read(*arguments, pieces=pieces, read=folders._read):
            pieces.append(read(*arguments))
            return pieces[-1]

        config = mixtral_config(folder / str(index), parallel=layout, load_from=str(run / 'export'))
        with mock.patch.object(folders, '_read', read):
            runner = build_runner(config)
        own = runner.model.state_dict()
        held = sum(imoe.tensors.local(tensor).nbytes for tensor in own.values())
        assert sum(piece.nbytes for piece in pieces) == held < 0.8 * sum(t.nbytes for t in whole.values())
        for name, tensor in own.items():
            assert torch.equal(
                tensor.full_tensor() if hasattr(tensor, 'full_tensor') else tensor, whole[name]
            )
        runner.resources.close()


@pytest.mark.slow
def test_a_rank_reads_only_the_bytes_that_it_holds(run, tmp_path):
    layouts = [dict(expert=2), dict(fsdp=True), dict(tensor=2), dict(pipeline=2)]
    on_ranks(2, load_and_count, tmp_path, run, layouts)
