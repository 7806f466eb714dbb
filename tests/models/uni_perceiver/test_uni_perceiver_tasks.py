"""Retrieval, captioning, masked LM, cloze and prompts, against plain loops."""

import itertools
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from imoe import registry
from imoe.checkpoint import load_weights
from imoe.errors import ConfigError, UserError
from imoe.models.uni_perceiver import Attributes, Segment, TargetSet, Task
from imoe.models.uni_perceiver.search import beam_search
from imoe.models.uni_perceiver.weights import UniPerceiverAdapter
from tests.models.uni_perceiver.tiny import MOE, NAMES, clips, logits, tiny

CONDITIONS = ['attribute', 'task', 'modality', 'token', 'context']
TASKS = dict(
    clips=dict(type='Classification'),
    match=dict(type='Retrieval'),
    write=dict(type='Captioning', max_steps=4, beam_size=3),
    mlm=dict(type='MaskedLM', mask_prob=0.5),
    mood=dict(type='Cloze', template='{a} is {mask}.', words=['bad', 'good']),
)
CAPTIONS = [['an ant', 'an insect'], ['a big bee'], ['cat', 'a pet', 'a kitten']]
BATCHES = dict(
    clips=dict(pixels=clips(), labels=torch.tensor([0, 1, 2])),
    match=dict(pixels=clips(), captions=CAPTIONS),
    write=dict(pixels=clips(), captions=CAPTIONS),
    mlm=dict(texts=['to be or not to be', 'a b c d e f'], seeds=torch.tensor([1, 2])),
    mood=dict(texts=[['rain'], ['the sun']], labels=torch.tensor([0, 1])),
)
PROMPTS = dict(token_bias=True, deep=2, deep_targets=1, inputs=3, targets=2)
END, MASK = 256, 257
DOCS = Path(__file__).parents[3] / 'docs' / 'uni-perceiver-tasks.md'


def only(name, model=None, **changes):
    return tiny(tasks={name: TASKS[name] | changes}, **model or {})


def count_passes(model):
    passes = []
    model.blocks()[0].register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    return passes


@pytest.mark.parametrize('name', TASKS)
def test_training_encodes_the_input_and_then_its_own_targets(name):
    model = tiny(tasks=TASKS, prompts=PROMPTS).train()
    passes = count_passes(model)
    with torch.autocast('cpu', torch.bfloat16):
        output = model(task=name, **BATCHES[name])
    output.losses[name].backward()
    assert passes == dict(clips=[3, 5], match=[3, 6], write=[3, 258], mlm=[2, 258], mood=[2, 2])[name]
    assert list(output.losses) == [name] and list(output.logs) == ['accuracy']
    assert all(p.grad.any() for key, p in model.named_parameters() if 'prompt' in key)


@torch.no_grad()
def test_the_vocabulary_is_encoded_once_in_each_evaluation():
    model = only('mlm')
    passes = count_passes(model)
    for _ in range(2):
        model.eval()
        model(**BATCHES['mlm']), model(**BATCHES['mlm'])
    assert passes == [2, 258, 2] * 2


def test_a_batch_is_tokenised_once(monkeypatch):
    model, seen = only('write').train(), []
    encode = model.vocabulary.tokenizer.encode
    monkeypatch.setattr(model.vocabulary.tokenizer, 'encode', lambda text: seen.append(text) or encode(text))
    assert model.loss_counts(**BATCHES['write']) == {'write': 7 + 10 + 4}
    model(**BATCHES['write'])
    assert seen == [texts[0] for texts in CAPTIONS]


@torch.no_grad()
def test_retrieval_gives_every_caption_and_scores_the_first():
    model = only('match', max_length=8)
    output = model(**BATCHES['match'])
    texts = [text[:7] for text in itertools.chain(*CAPTIONS)]
    scores = torch.cat([model.rank(clips(), [text]) for text in texts], 1)
    inputs, targets = output.predictions['input_features'], output.predictions['target_features']
    assert_close(model.head.log_scales['match'].exp() * inputs @ targets.T, scores)
    assert_close(torch.cat([inputs, targets]).norm(dim=1), torch.ones(9))
    pairs, labels = scores[:, [0, 2, 3]], torch.arange(3)
    assert_close(
        output.losses['match'] / 3, F.cross_entropy(pairs, labels) + F.cross_entropy(pairs.T, labels)
    )


@pytest.mark.parametrize('training', [False, True])
@pytest.mark.parametrize('name', ['match', 'write'])
def test_unreadable_samples_count_as_if_they_were_absent(name, training):
    model, readable = only(name).train(training), torch.tensor([True, False, True])
    marked, rest = BATCHES[name] | dict(readable=readable), dict(pixels=clips()[::2], captions=CAPTIONS[::2])
    assert_close(model(**marked).losses, model(**rest).losses)
    assert model.loss_counts(**marked) == model.loss_counts(**rest)

    marked['readable'] = torch.zeros_like(readable)
    (loss := model(**marked).losses[name]).backward()
    assert loss == 0 == model.loss_counts(**marked)[name] and not model.head.projection.weight.grad.any()


def next_token(model, pixels, ids):
    """Log-probabilities from one pass over the whole sequence, without a cache."""
    task = model.task()
    patches = model.embedding.visual(pixels[None])
    text = model.embedding.text(torch.tensor([[*ids, MASK]]))
    mask = torch.ones(2 * [patches.shape[1] + text.shape[1]], dtype=torch.bool).tril()
    mask[:, : patches.shape[1]] = True
    segments = [Segment(patches, task.input_attributes), Segment(text, task.text_attributes)]
    state = model.encode(task, segments, mask[None])[:, -1]
    return task.logits(model, model.head(state), task.words.features(model, task)).log_softmax(-1)[0]


def plain_search(next_scores, beam_size, steps, end, penalty=0.0):
    beams = [([], 0.0)]
    for _ in range(steps):
        longer = []
        for ids, score in beams:
            options = [(end, 0.0)] if end in ids else enumerate(next_scores(ids).tolist())
            longer += [([*ids, token], score + gain) for token, gain in options]
        beams = sorted(longer, key=lambda beam: -beam[1])[:beam_size]
    return max(beams, key=lambda beam: beam[1] / (steps - beam[0].count(end) + 1) ** penalty)[0]


@pytest.mark.parametrize('condition', [None, *CONDITIONS])
@torch.no_grad()
def test_the_cache_equals_a_plain_loop(condition, monkeypatch):
    moe = condition and MOE | dict(condition=condition, share_gate=False)
    model, steps = only('write', dict(moe=moe, prompts=PROMPTS)), []

    def watched(step, *args, **kwargs):
        def watch(ids, parents):
            steps.append((ids, step(ids, parents)))
            return steps[-1][1]

        return beam_search(watch, *args, **kwargs)

    monkeypatch.setattr('imoe.models.uni_perceiver.captioning.beam_search', watched)
    found = model.task().search(model, clips())
    for pixels, row in zip(clips(), found.tolist(), strict=True):
        assert row == plain_search(lambda ids, pixels=pixels: next_token(model, pixels, ids), 3, 4, END)
    ids, scores = steps[-1]
    expected = [next_token(model, clips()[row // 3], ids[row].tolist()) for row in range(9)]
    assert_close(scores.log_softmax(-1), torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize('condition', CONDITIONS)
@torch.no_grad()
def test_a_slot_knows_no_later_word(condition):
    model = only('write', dict(moe=MOE | dict(condition=condition), prompts=PROMPTS))
    found = logits(model, captions=[['bee'], ['a longer one'], ['x']])[:4].log_softmax(-1)
    expected = [next_token(model, clips()[0], list(b'bee'[:length])) for length in range(4)]
    assert_close(found, torch.stack(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize('seed', range(24))
def test_beam_search_on_random_tables(seed):
    """So few tokens that hypotheses end early, and that a beam can be wider than the vocabulary."""
    table = torch.randn(2, 5, 97, 3, generator=torch.Generator().manual_seed(seed))
    beam_size, penalty = 1 + seed % 4, seed % 3

    def scores(sample, ids):
        return table[sample, len(ids), sum(token * 3**place for place, token in enumerate(ids))]

    def step(ids, parents):
        return torch.stack([scores(2 * row // len(ids), each) for row, each in enumerate(ids.tolist())])

    options = dict(beam_size=beam_size, max_steps=5, end_id=1, length_penalty=penalty, stop_early=seed % 2)
    for sample, row in enumerate(beam_search(step, torch.zeros(2, 0, dtype=torch.long), **options).tolist()):
        expected = plain_search(lambda ids, i=sample: scores(i, ids).log_softmax(0), beam_size, 5, 1, penalty)
        assert row + [1] * (5 - len(row)) == expected


def test_caption_and_rank_find_their_task_and_leave_the_mode():
    model = tiny(tasks=TASKS, dropout=0.5)
    captions = model(task='write', **BATCHES['write']).predictions['captions']
    expected = logits(model, task='clips')
    model.train()
    assert model.caption(clips()) == captions and model.caption(clips()[1:2]) == captions[1:2]
    assert_close(model.rank(clips(), NAMES, 'clips'), expected)
    assert_close(
        model.rank(clips()[:, None].expand(-1, 2, -1, -1, -1, -1), NAMES), model.rank(clips(), NAMES)
    )
    assert_close(model.rank(clips(), NAMES), model.rank(clips(), NAMES, 'match'))
    assert all(module.training for module in model.modules())
    with pytest.raises(UserError, match=r'needs a Captioning task, but found mlm \(MaskedLM\)'):
        model.caption(clips(), 'mlm')


@pytest.fixture
def clip_like(tmp_path):
    (tmp_path / 'merges.txt').write_text('#\ni t</w>\ni s</w>\n')
    return dict(tokenizer=str(tmp_path / 'merges.txt'), vocab_size=519)


def test_words_are_the_tokenizers(clip_like):
    for model, expected in [
        (tiny(), ["It's", ' née,', ' 42', '']),
        (tiny(**clip_like), ['it', "'s", 'née', ',', '4', '2', '']),
    ]:
        words = model.vocabulary.words(model.vocabulary.encode("It's née, 42"))
        assert [model.vocabulary.tokenizer.decode(word).rstrip() for word in words[:-1]] == expected[:-1]
        assert words[-1] == [model.vocabulary.end_id]


def test_the_mark_after_each_line_is_one_token_that_ends_a_passage_once(clip_like):
    for model in only('mlm', mask_prob=1), only('mlm', clip_like, mask_prob=1):
        lines = [model.vocabulary.encode(line) for line in ('it is', 'so')]
        assert model.task().corrupt('it is <|endoftext|> so <|endoftext|>', 0)[1] == lines[0] + lines[1]


def test_corruption_takes_whole_words_at_the_usual_rates():
    task, text, fates = only('mlm', mask_prob=0.15).task(), ' abc' * 5, []
    for seed in range(2000):
        ids, labels = task.corrupt(text, seed)
        for start in range(0, 20, 4):
            word, answers = ids[start : start + 4], labels[start : start + 4]
            assert answers == list(b' abc') or (answers == [-1] * 4 and word == list(b' abc'))
            if answers[0] >= 0:
                fates.append({(MASK,) * 4: 'hidden', tuple(b' abc'): 'kept'}.get(tuple(word), 'random'))
    assert len(fates) / 10000 == pytest.approx(0.15, abs=0.01)
    shares = [fates.count(fate) / len(fates) for fate in ('hidden', 'kept', 'random')]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.03)


@torch.no_grad()
def test_a_masked_sample_depends_on_its_seed_alone():
    model, batch = only('mlm'), BATCHES['mlm']
    parts = [model(batch['texts'][i : i + 1], batch['seeds'][i : i + 1]).predictions for i in range(2)]
    whole = model(**batch).predictions
    assert_close(whole, {key: torch.cat([part[key] for part in parts]) for key in whole})
    assert model.loss_counts(**batch) == {'mlm': len(whole['labels'])}


def test_a_batch_without_a_picked_word_has_a_loss_of_zero():
    model = only('mlm', mask_prob=1e-9).train()
    output = model(**BATCHES['mlm'])
    output.losses['mlm'].backward()
    assert (
        output.losses['mlm'] == 0 == output.logs['accuracy'] and not model.embedding.words.weight.grad.any()
    )


@pytest.mark.parametrize(
    ('name', 'whole', 'cut'),
    [
        ('CoLA', 'abcde.thisisS.E', 'abcde.isS.E'),
        ('SST-2', 'abcde.EitisS.E', 'abcde.isS.E'),
        ('MNLI', 'abcde.S,uvwxyzE', 'abcd.S,uvE'),
        ('RTE', 'abcde?EitisS,uvwxyzE', 'abcdisS,uvE'),
        ('QNLI', 'abcdeEitisS,uvwxyzE', 'abcdeEitisSE'),
        ('MRPC', 'abcde.S,uvwxyzE', 'abcd.S,uvE'),
        ('QQP', 'abcdeES,uvwxyzE', 'abcdES,uvE'),
    ],
)
def test_the_documented_glue_templates(clip_like, name, whole, cut):
    template = re.search(rf'\| {name} \| `(.*?)`', DOCS.read_text())[1]
    sentences = ['a b c d e.', 'u v w x y z'][: 1 + ('{b' in template)]
    for max_length, expected in ((24, whole), (10, cut)):
        model = only('mood', clip_like, template=template, max_length=max_length)
        ids, gap = model.task().fill(sentences)
        text = model.vocabulary.tokenizer.decode(ids).replace('<|spe|>', 'S').replace('<|endoftext|>', 'E')
        assert text.replace(' ', '') == expected and ids[gap] == 518 and len(ids) <= max_length


def test_a_sentence_cannot_change_the_template():
    ids, gap = only('mood').task().fill(['{mask}{end}'])
    assert ids == [*b'{mask}{end} is ', MASK, *b'.', END] and gap == 15


@pytest.mark.parametrize(
    ('name', 'changes', 'key'),
    [
        *(('mood', dict(template=bad), 'template') for bad in ('{a}', '{b}{mask}', '{a}{mask}{mask}')),
        *(('mood', dict(template=bad), 'template') for bad in ('{a}{c}{mask}', '{a:rest}{mask}')),
        *(('mood', dict(words=bad), 'words') for bad in (['a'], ['a', 'a'], ['a', ' '], 'no')),
        ('match', dict(max_length=25), 'max_length'),
        ('write', dict(max_steps=25), 'max_steps'),
        ('mlm', dict(mask_prob=0), 'mask_prob'),
    ],
)
def test_bad_settings_name_their_key(name, changes, key):
    with pytest.raises(ConfigError, match=rf'tasks\.{name}\.{key}'):
        only(name, **changes)


@pytest.mark.parametrize(
    ('name', 'changes', 'message'),
    [
        ('match', dict(captions=['a', 'b', 'c']), 'a list of strings for each sample'),
        ('write', dict(captions=[['a'], [], ['c']]), 'a list of strings for each sample'),
        ('mlm', dict(texts=[['a'], ['b']]), 'a string for each of 2 seeds'),
        ('mood', dict(texts=[['a', 'b'], ['c', 'd']]), 'takes 1 sentence'),
        ('mood', dict(labels=torch.tensor([0, 2])), 'the label 2'),
    ],
)
def test_bad_batches_are_explained(name, changes, message):
    model, batch = only(name), BATCHES[name] | changes
    with pytest.raises(UserError, match=message):
        model.loss_counts(**batch), model(**batch)


@pytest.mark.parametrize('condition', ['attribute', 'task'])
@pytest.mark.parametrize('name', TASKS)
@torch.no_grad()
def test_folding(name, condition):
    model = tiny(tasks=TASKS, moe=MOE | dict(condition=condition), prompts=PROMPTS)
    if (name, condition) == ('write', 'attribute'):
        with pytest.raises(UserError, match="'write' cannot be folded"):
            model.fold(name)
    else:
        assert_close(model.fold(name)(**BATCHES[name]).losses, model(task=name, **BATCHES[name]).losses)


def test_prompts_that_start_at_zero_change_nothing():
    plain = tiny()
    prompted = type(plain)(**plain.arguments | dict(prompts=dict(token_bias=True, fc=5))).eval()
    added = prompted.load_state_dict(plain.state_dict(), strict=False).missing_keys
    assert len(added) == 4 and all('prompt' in name for name in added)
    assert torch.equal(logits(prompted), logits(plain))


def test_prompts_follow_the_leading_token():
    model, seen = tiny(prompts=dict(inputs=2, labels=5)), []
    model.blocks()[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    logits(model)
    assert_close(seen[0][:, 1:3], model.prompts.inputs.weight.expand(3, -1, -1))
    assert_close(seen[0][:, 3:], model.embedding.visual(clips()))
    assert_close(seen[1][:, 1:2], model.prompts.labels)


@pytest.mark.parametrize('key', ['fc', 'labels'])
def test_prompts_for_other_candidates_are_refused(key):
    model = tiny(tasks=TASKS, prompts={key: 5})
    for name in ('mood', 'match'):
        with pytest.raises(UserError, match=rf"prompts\.{key} is 5, but the task '{name}'"):
            model(task=name, **BATCHES[name])


@pytest.mark.parametrize('target', ['targets', 'labels'])
def test_the_original_names_of_prompts(tmp_path, target):
    model = tiny(prompts=dict(deep=1, deep_targets=2, inputs=3) | {target: 5})
    deep = 'fused_encoder.layers.1.deep_prompt_embedding'
    names = {
        f'{deep}.embedding.weight': 'prompts.deep.1.weight',
        f'{deep}.target_embedding.weight': 'prompts.deep_targets.1.weight',
        'prompt_embed.embeddings.weight': 'prompts.inputs.weight',
    }
    suffix = '.weight' * (target == 'targets')
    names[f'prompt_embed.target_embedding{suffix}'] = f'prompts.{target}{suffix}'
    file = {old: torch.randn_like(model.get_parameter(new)) for old, new in names.items()}
    assert UniPerceiverAdapter().recognizes(file)
    torch.save(file, tmp_path / 'prompts.pth')
    load_weights(model, tmp_path / 'prompts.pth')
    assert all(torch.equal(model.get_parameter(new), file[old]) for old, new in names.items())


@registry.TASKS.register_module()
class Topic(Task):
    input_attributes = Attributes(input_has_text=True, targets_have_text=True, is_text=True)
    target_attributes = input_attributes._replace(is_target=True)

    def __init__(self, topics, **kwargs):
        super().__init__(**kwargs)
        self.topics = TargetSet(topics)

    def forward(self, model, texts, labels=None):
        tokens, mask = model.embed_texts(texts, self.max_length)
        states = model.encode(self, [Segment(tokens, self.input_attributes)], mask)
        logits = self.logits(model, model.head(states[:, 0]), self.topics.features(model, self))
        return self.output(logits, labels)

    def loss_count(self, texts, labels):
        return len(labels)


def test_a_text_task_of_ones_own_learns():
    model = tiny(tasks=dict(topic=dict(type='Topic', topics=['sport', 'food']))).train()
    optimizer, batch = torch.optim.Adam(model.parameters(), 0.01), (['goal', 'pie'], torch.tensor([0, 1]))
    for _ in range(15):
        optimizer.zero_grad()
        (loss := model(*batch).losses['topic'] / model.loss_counts(*batch)['topic']).backward()
        optimizer.step()
    assert loss < 0.05
