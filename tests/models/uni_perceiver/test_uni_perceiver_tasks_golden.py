"""The tasks and the prompts against numbers from the original code."""

import itertools

import pytest
import tokenizers
import torch

from imoe.layers import Gate
from tests.models.uni_perceiver.test_uni_perceiver_golden import Case, close

pytestmark = pytest.mark.golden
GATES = {
    'attention.gate': 'self_attn.qkv_proj',
    'feed_forward.gate': 'linear1',
    'feed_forward.down_gate': 'linear2',
}
KINDS = {
    'image_retrieval': 'Retrieval',
    'image_caption': 'Captioning',
    'text_mlm': 'MaskedLM',
    'text_classification': 'Cloze',
    'video_classification': 'Classification',
}


class TaskCase(Case):
    """Its tokenizer reads the word '7' as id 7, so that the file's ids can come in as texts."""

    def changes(self, section, experts, tmp_path):
        sizes, moe, (task,) = (self.settings[key] for key in ('MODEL', 'MOE', 'TASKS'))
        special = self.info['special_ids']
        names = {special['endoftext']: '<|endoftext|>', special['spe']: '<|spe|>'}
        self.words = [names.get(index, str(index)) for index in range(sizes['VOCAB_SIZE'])]
        vocabulary = {word: index for index, word in enumerate(self.words)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, self.words[0]))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(list(names.values()))
        tokenizer.save(str(tmp_path / 'tokenizer.json'))

        self.kind = section['type'] = KINDS[task['DATASETS']['TASK_TYPE']]
        if self.kind == 'Cloze':
            section |= dict(template='{a} {mask} {b}', words=self.texts('target'))
        if search := task.get('DECODE_STRATEGY'):
            section |= dict(beam_size=search['BEAM_SIZE'], length_penalty=search['LEN_PENALTY'])
            section |= dict(max_steps=task['MODEL']['EVAL_MAX_SEQ_LEN'])
        experts['share_gate'] = moe.get('FFN_SHARE_GATE_DECISION', True)
        if moe.get('MOE_EXPERT_LOCATION') == 'all':
            experts['layers'] = list(range(moe['MOE_LAYER_START_IDX'], sizes['BERT']['NUM_HIDDEN_LAYERS']))
        if moe.get('MOE_EXPERT_TYPE') == 'FFN':
            experts['branches'] = ['feed_forward']
        prompts = sizes.get('PROMPT') and dict(
            token_bias=True,
            deep=sizes['PROMPT_EMBED']['INPUT_DEEP_PROMPT_LENGTH'],
            fc=sizes.get('FC_PROMPT_OUT', 0),
        )
        return dict(tokenizer=str(tmp_path / 'tokenizer.json'), prompts=prompts)

    def rows(self, side):
        ids, lengths = self[f'inputs.{side}_ids'].tolist(), self[f'inputs.{side}_lengths'].tolist()
        return [row[:length] for row, length in zip(ids, lengths, strict=True)]

    def spell(self, ids):
        return ' '.join(self.words[index] for index in ids)

    def texts(self, side):
        return [self.spell(row[:-1]) for row in self.rows(side)]

    def batch(self):
        if self.kind == 'Classification':
            return dict(pixels=self['inputs.video'], labels=self['inputs.labels'])
        if self.kind == 'MaskedLM':  # The file's texts are corrupted already.
            rows, labels = self.rows('text'), self['inputs.labels'].tolist()
            self.model.task().corrupt = lambda text, seed: (rows[seed], labels[seed])
            return dict(texts=[''] * len(rows), seeds=torch.arange(len(rows)))
        if self.kind == 'Cloze':
            texts = [text.split('<|spe|>') for text in self.texts('text')]
            return dict(texts=texts, labels=self['inputs.labels'])
        texts = self.texts('target' if self.kind == 'Retrieval' else 'text')
        return dict(pixels=self['inputs.image'], captions=[[text] for text in texts])

    def real(self):
        """False for the padding of the input sequence."""
        real = torch.ones(self['outputs.hidden'].shape[:2], dtype=torch.bool)
        if 'inputs.text_ids' in self.tensors:
            text = torch.arange(self['inputs.text_ids'].shape[1]) < self['inputs.text_lengths'][:, None]
            text = text.repeat(1, 2 if self.kind == 'Captioning' else 1)
            real[:, -text.shape[1] :] = text
        return real


@pytest.mark.parametrize(
    'name', ['retrieval', 'caption', 'prompt_caption', 'mlm', 'text_cls', 'prompt_video_cls']
)
def test_states_routes_loss_and_gradients(golden_dir, tmp_path, name):
    case = TaskCase(golden_dir, name, tmp_path)
    model, batch, embedded, hidden, routes = case.model, case.batch(), [], [], {}
    for key, parameter in model.named_parameters() if name.startswith('prompt') else ():
        parameter.requires_grad_('prompt' in key or ('norm' in key and 'gate' not in key))
    for key, module in model.named_modules():
        if isinstance(module, Gate):
            _, layer, gate = key.split('.', 2)
            calls = routes[f'{layer}.{GATES[gate]}'] = []
            module.register_forward_hook(lambda _, __, decision, calls=calls: calls.append(decision))
    model.blocks()[0].register_forward_pre_hook(lambda _, inputs: embedded.append(inputs[0]))
    model.blocks()[-1].register_forward_hook(lambda _, __, output: hidden.append(output.hidden))
    output = model(**batch)
    loss = output.losses['task'] / model.loss_counts(**batch)['task']
    loss.backward()

    real = case.real()
    assert len(hidden) == 2
    close(embedded[0][real], case['outputs.embedded'][real])
    close(hidden[0][real], case['outputs.hidden'][real])
    close(hidden[1][:, 0], case['outputs.target_hidden'])
    close(loss, case['outputs.loss'])
    case.check_routes(routes, 'outputs.route.')
    case.check_gradients()
    if name == 'retrieval':
        close(output.predictions['input_features'], case['outputs.input_feats'])
        close(output.predictions['target_features'], case['outputs.target_feats'])
        close(model.rank(batch['pixels'], case.texts('target')), case['outputs.logits'])
    else:
        close(output.predictions['logits'], case['outputs.logits'])


@pytest.mark.parametrize('name', ['caption', 'prompt_caption'])
@torch.no_grad()
def test_beams(golden_dir, tmp_path, name):
    case = TaskCase(golden_dir, name, tmp_path)
    model, pixels, expected = case.model.eval(), case['inputs.image'], case['outputs.beam_ids']
    assert model.task().search(model, pixels).tolist() == expected.tolist()
    end = case.info['special_ids']['endoftext']
    captions = [case.spell(itertools.takewhile(end.__ne__, row)) for row in expected.tolist()]
    assert model.caption(pixels) == captions
    every = [index for index in range(len(case.words)) if index != end]  # A beam may hold any of them.
    assert model.vocabulary.decode(every) == case.spell(every)
    assert list(model.vocabulary.tokens(case.spell(every))) == every
    for row, caption in enumerate(captions):
        ids = torch.tensor(model.vocabulary.encode(caption))[: expected.shape[1], None]
        logits = model(pixels[row : row + 1], [[caption]]).predictions['logits']
        close(logits.log_softmax(-1).gather(1, ids)[:, 0], case['outputs.beam_logprobs'][row, : len(ids)])
