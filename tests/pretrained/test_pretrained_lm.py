"""``PretrainedLM`` on both backends: built directly, in a run, and after its folder has gone."""

import shutil
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import imoe
from imoe.builder import evaluate_checkpoint
from imoe.builder.plan import describe_run
from imoe.errors import ConfigError, UserError
from imoe.models import MoELM, PretrainedLM
from imoe.registry import MODELS
from tests.pretrained.conftest import IDS, built, command, edit_config, reference_logits, save_model

BACKENDS = pytest.mark.parametrize('backend', ['imoe', 'transformers'])


@pytest.fixture
def hub(source, monkeypatch):
    """Every name on the hub is ``source``. The list gets the patterns that were asked for."""
    asked = []
    monkeypatch.setattr(
        'huggingface_hub.snapshot_download',
        lambda name, allow_patterns: asked.extend(allow_patterns) or source,
    )
    return asked


@BACKENDS
def test_built_directly_it_has_the_folders_weights(original, backend, monkeypatch):
    monkeypatch.setenv('HOME', str(original.parent))
    model = MODELS.build(dict(type='PretrainedLM', path=f'~/{original.name}', backend=backend))
    assert isinstance(model, MoELM) == (backend == 'imoe')
    assert_close(model.logits(IDS), reference_logits(original))
    assert model.source.eos_token_ids == [2, 3]


def test_auto_says_which_backend_it_takes_and_why(source, config, tmp_path, monkeypatch):
    assert isinstance(PretrainedLM(source), MoELM)
    edit_config(source, hidden_act='tanh')
    assert_close(built(config).model.eval().logits(IDS), reference_logits(source))
    log = (tmp_path / 'run/train.log').read_text()
    assert 'on the backend transformers' in log and "hidden_act='tanh'" in log
    with pytest.raises(ConfigError, match="hidden_act='tanh'"):
        PretrainedLM(source, backend='imoe')
    monkeypatch.setitem(sys.modules, 'transformers', None)
    with pytest.raises(ConfigError, match=r"hidden_act='tanh'.*imoe\[transformers\]"):
        PretrainedLM(source)


def test_a_folders_own_code_never_runs(source):
    (source / 'custom.py').write_text('raise SystemExit("it ran")')
    classes = {'AutoConfig': 'custom.Config', 'AutoModelForCausalLM': 'custom.Model'}
    edit_config(source, model_type='homemade', auto_map=classes)
    with pytest.raises(ConfigError, match='homemade'):
        PretrainedLM(source)


def test_a_run_draws_no_weight_and_takes_the_tokenizer_with_its_start_token(config, source, monkeypatch):
    monkeypatch.setattr('imoe.parallel.initialization.Initializer._draw', None)
    runner = built(config)
    assert_close(runner.model.eval().logits(IDS), reference_logits(source))
    assert runner.loader.dataset[0]['input_ids'].tolist() == [*IDS[0].tolist(), 2]


@BACKENDS
@pytest.mark.parametrize('fault', ['missing', 'shape'])
def test_a_tensor_that_does_not_fit_is_an_error(config, source, backend, fault):
    tensors = load_file(source / 'model.safetensors')
    norm = tensors.pop('model.norm.weight')
    save_file(
        tensors | ({'model.norm.weight': norm[1:]} if fault == 'shape' else {}), source / 'model.safetensors'
    )
    with pytest.raises(ConfigError, match=rf'model\.path: .*model\.norm\.weight.*{fault}'):
        built(config, model=dict(backend=backend))
    with pytest.raises(UserError, match=r'model\.norm\.weight'):
        PretrainedLM(source, backend)


def test_load_from_goes_on_top(config, source, tmp_path):
    save_file({'norm.weight': torch.full([16], 3.0)}, tmp_path / 'norm.safetensors')
    model = built(config, load_from=str(tmp_path / 'norm.safetensors')).model
    assert_close(
        model.state_dict(), PretrainedLM(source).state_dict() | {'norm.weight': torch.full([16], 3.0)}
    )


def test_a_dry_run_downloads_no_weights(config, hub):
    assert 'MoELM' in describe_run(config | dict(model=dict(type='PretrainedLM', path='some/model')))
    assert 'config.json' in hub and not any('safetensors' in pattern for pattern in hub)


@BACKENDS
def test_a_checkpoint_needs_its_folder_no_more(config, source, text, backend, tmp_path, capsys):
    config['model']['backend'] = backend
    config['val_data'] = dict(dataset=text, batch_size=4)
    unbroken = imoe.train(config, total_iters=3, work_dir=str(tmp_path / 'unbroken'))
    imoe.train(config)
    shutil.rmtree(source)
    resumed = imoe.train(config, total_iters=3, resume=True)
    assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)
    assert evaluate_checkpoint(config, resumed.work_dir)['loss'] == pytest.approx(
        unbroken.val_metrics['loss']
    )

    export = tmp_path / 'export'
    assert command('export', resumed.work_dir, export, '--dtype', 'fp32') == 0
    assert_close(reference_logits(export), unbroken.model.eval().logits(IDS))
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    reference = transformers.AutoModelForCausalLM.from_pretrained(export)
    ids = reference.generate(**tokenizer('the cat', return_tensors='pt'), max_new_tokens=3, do_sample=False)
    for path in resumed.work_dir, export:
        assert imoe.Predictor(path).generate('the cat', 3, temperature=0) == tokenizer.decode(ids[0, 1:])


@pytest.mark.parametrize('on_hub', [False, True])
def test_the_folder_is_the_base_of_tuned_only(config, source, hub, on_hub, tmp_path):
    config['model']['path'] = 'some/model' if on_hub else str(source)
    config['optimizer']['trainable'] = ['norm']
    config['checkpoint_config'] = dict(tuned_only=True)
    imoe.train(config)
    if not on_hub:
        config['model']['path'] = str(source.rename(tmp_path / 'moved'))
    runner = imoe.train(config, total_iters=3, resume=True)
    assert 'embedding.weight' in runner.base.tensors
    if not on_hub:
        assert command('export', runner.work_dir, config['model']['path']) == 2
    assert_close(imoe.load_model(runner.work_dir).state_dict(), runner.model.state_dict())


def test_a_resume_says_that_it_ignores_a_changed_folder(config, source, caplog):
    imoe.train(config)
    edit_config(source, max_position_embeddings=128)
    assert built(config, resume=True).model.max_positions == 64
    assert "config.json differs from the checkpoint's copy" in caplog.text


def test_a_plain_name_is_on_the_hub_unless_it_is_a_mistyped_path(hub, source, monkeypatch):
    assert imoe.Predictor('some/model').generate('the', 0) == 'the'
    monkeypatch.chdir(source.parent)
    with pytest.raises(ConfigError, match='source/typo does not exist'):
        PretrainedLM('source/typo')


@pytest.mark.parametrize('backend', ['imoe', 'transformers'])
def test_two_weights_that_the_config_ties_must_be_equal(config, source, backend):
    edit_config(source, tie_word_embeddings=True)
    with pytest.raises(ConfigError, match=r'differ, but config\.json ties them'):
        built(config, model=dict(backend=backend))


def test_tied_weights_are_compared_to_their_last_row(source):
    edit_config(source, tie_word_embeddings=True)
    tensors = load_file(source / 'model.safetensors')
    tensors['lm_head.weight'] = tensors['model.embed_tokens.weight'].clone()
    save_file(tensors, source / 'model.safetensors')
    assert_close(PretrainedLM(source).head.weight, tensors['lm_head.weight'].float())
    tensors['lm_head.weight'][-1] += 1  # As after training only the rows of added tokens.
    save_file(tensors, source / 'model.safetensors')
    with pytest.raises(UserError, match=r'differ, but config\.json ties them'):
        PretrainedLM(source)


def test_a_mistral_with_layer_types_has_its_windows_by_layer(tmp_path):
    source = save_model(tmp_path / 'source', 'mistral', num_hidden_layers=2, sliding_window=2)
    edit_config(source, layer_types=['full_attention', 'sliding_attention'])
    model = PretrainedLM(source)
    model.save_pretrained(tmp_path / 'export')
    assert_close(model.logits(IDS), reference_logits(source))
    assert_close(reference_logits(tmp_path / 'export'), reference_logits(source))


def test_upcycling_keeps_the_logits_and_must_be_exportable(config, tmp_path):
    dense = save_model(tmp_path / 'dense', 'llama', tie_word_embeddings=True)
    moe = dict(num_experts=3, top_k=2)
    expected = reference_logits(dense)
    assert_close(built(config, model=dict(path=str(dense), moe=moe)).model.eval().logits(IDS), expected)
    PretrainedLM(dense, moe=moe).save_pretrained(tmp_path / 'export')
    assert_close(reference_logits(tmp_path / 'export'), expected)
    with pytest.raises(ConfigError, match='could not be exported'):
        PretrainedLM(dense, moe=moe | dict(eval_capacity_factor=1.0))


def test_a_model_whose_documents_leak_has_rows_unpacked_or_refused(config, source, text):
    class Packed(list):
        def unpack(self):
            self.append(self[0])

    model = PretrainedLM(source)
    model.separates_documents = False
    config['model'] = model
    rows = Packed([dict(input_ids=IDS[0], labels=IDS[0])])
    assert built(config | dict(train_data=dict(dataset=rows, batch_size=1))).loader.size == 2
    text['separate_documents'] = True
    with pytest.raises(ConfigError, match='PackedText needs its documents kept apart'):
        built(config)


@pytest.mark.slow
@torch.no_grad()
def test_the_released_smollm2():
    name = 'HuggingFaceTB/SmolLM2-135M'
    try:
        reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f'{name} cannot be downloaded: {error}')
    prompt = 'A mixture of experts is a neural network that'
    ids = reference.generate(**tokenizer(prompt, return_tensors='pt'), max_new_tokens=50, min_new_tokens=50)
    predictor = imoe.Predictor(name, device='cpu')
    assert isinstance(predictor.model, MoELM)
    assert_close(predictor.model.logits(ids), reference(ids).logits, rtol=0, atol=1e-4)
    assert predictor.generate(prompt, 50, temperature=0) == tokenizer.decode(ids[0])
