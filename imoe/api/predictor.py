"""Use a trained model on prompts and files. The commands that take a ``MODEL`` do no more than this."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from imoe.api.conversation import Conversation, checked_text
from imoe.api.inputs import list_inputs
from imoe.api.logits import LogitsClassifier
from imoe.arguments import PositiveInt, check_arguments, check_value, under_key
from imoe.builder.precision import allowing_tf32, warn_without_tf32
from imoe.builder.ready import recorded_class
from imoe.builder.tokenizers import trained_tokenizer, with_trained_bos
from imoe.builder.trained import (
    DATA_KEYS,
    exported_config,
    load_folder,
    load_model,
    saved_class_names,
    saved_config,
)
from imoe.builder.world import choose_device
from imoe.config.settings import PathLike
from imoe.data import load_tokenizer
from imoe.data.chat import with_template
from imoe.data.files.records import holds_records, suffix_of
from imoe.data.files.tables import lines_of, read_table
from imoe.data.text import Tokenizer
from imoe.data.vision.lists import unquote
from imoe.errors import ConfigError, UserError
from imoe.layers.frozen import hold_experts_in_bf16
from imoe.logs import logger
from imoe.memory import explaining_memory
from imoe.pretrained.folders import is_pretrained, with_hub_prefix
from imoe.pretrained.generation import Sampling, TextModel
from imoe.pretrained.images import image_processor
from imoe.pretrained.source import source_of
from imoe.protocols import GeneratesText, Predicts, PreparesFiles, StreamsTokens, offers
from imoe.registry import DATASETS
from imoe.scopes import without_imports
from imoe.seeding import preserving_random_state, seed_all
from imoe.storage.reading import read_text

Names = tuple[str, ...] | str  # Or the file that holds them.


class _Question(NamedTuple):
    """A ``Prediction`` whose ``names`` are given the number of logits, and the form of its answer."""

    compute: Callable[[Tensor], Any]
    names: Callable[[int], Sequence[str]] | None
    task: str | None
    key: str = 'classes'
    top_k: int = 5


class Predictor:
    """A trained model, with the tokenizer, the transforms and the ``tf32`` of its run.

    Args:
        path: A checkpoint, a work directory, a folded export, a Hugging Face folder or a name on the hub.
        ema: Take the average that ``EMAHook`` kept instead of the weights.
        device: As ``model_device``.
        model: Fill this one instead of building one. A run that was given its model as an object needs it.
        bf16_experts: Decode faster on the CPU, by holding in bf16 the expert weights that lose nothing by
            it. They are then frozen. The arithmetic stays in fp32.

    Attributes:
        model: In evaluation mode.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        ema: bool = False,
        device: str = 'auto',
        model: nn.Module | None = None,
        bf16_experts: bool = False,
    ) -> None:
        check_value(path, PathLike, 'path')
        self._path = with_hub_prefix(path)
        self._device = choose_device(device)
        self._is_folder = is_pretrained(self._path)
        if self._is_folder and (ema or model is not None):
            raise ConfigError('ema' if ema else 'model', f'{path} is an export, and holds one whole model.')
        if self._is_folder:
            self.model: nn.Module = load_folder(self._path).to(self._device)
            self._config = exported_config(self._path)
        else:
            self.model = load_model(self._path, ema=ema, device=device, model=model)
            self._config = saved_config(self._path)
        if bf16_experts:
            hold_experts_in_bf16(self.model)
        self._tf32 = self._config.get('tf32', False)
        if self._tf32:
            warn_without_tf32(self._device)
        self._tokenizers: dict[PathLike | None, Tokenizer] = {}
        self._datasets: dict[str | None, PreparesFiles] = {}
        self._last: tuple[tuple, _Question] | None = None  # It keeps the features of its class names.

    @explaining_memory('max_new_tokens', 'in generation', 'Lower it, or shorten the prompt.')
    def generate(
        self,
        prompt: str | Sequence[str] = '\n',
        max_new_tokens: int = 200,
        *,
        temperature: float = 0.8,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        tokenizer: PathLike | None = None,
        batch_size: int = 8,
    ) -> Any:
        """``prompt`` and a language model's continuation of it. A list of prompts gives a list of texts.

        Args:
            temperature: 0 takes the likeliest token.
            top_k: Draw from that many of the likeliest tokens.
            top_p: Draw from the likeliest tokens that sum to this.
            seed: Each prompt draws from it as it would alone.
            tokenizer: Instead of the one that the model was trained with.
            batch_size: How many prompts are continued at once.
        """
        lm = self._text_model(tokenizer)
        check_value(prompt, str | Sequence[str], 'prompt')
        check_value(batch_size, PositiveInt, 'batch_size')
        prompts = [prompt] if isinstance(prompt, str) else prompt
        typed = [lm.tokenizer.encode(checked_text(text, '`prompt`')) for text in prompts]
        rows = [lm.encode(text) for text in prompts]
        if not all(rows):
            raise UserError('`prompt` must hold at least one token.')
        sampling = Sampling(temperature, top_k, top_p)
        complete = functools.partial(lm.complete, max_new_tokens=max_new_tokens, sampling=sampling, seed=seed)
        with allowing_tf32(self._tf32):
            added = lm.map_batches(complete, rows, batch_size)
        texts = [lm.tokenizer.decode(start + end) for start, end in zip(typed, added, strict=True)]
        return texts[0] if isinstance(prompt, str) else texts

    def chat(
        self,
        system: str | None = None,
        *,
        max_new_tokens: int | None = None,
        seed: int = 0,
        tokenizer: PathLike | None = None,
        chat_template: PathLike | None = None,
        **sampling: float | None,
    ) -> Conversation:
        """A new conversation, whose ``send(message)`` yields the answer as it is written.

        Args:
            system: A system prompt.
            max_new_tokens: The most tokens in an answer. By default the checkpoint's setting, or 1024.
            chat_template: Jinja text or a file, instead of the checkpoint's template.
            sampling: ``temperature``, ``top_k``, ``top_p`` or ``repetition_penalty``, likewise.
        """
        lm = self._text_model(tokenizer, chat_template)
        if not offers(self.model, StreamsTokens):
            raise UserError(f'{self._path} holds a {type(self.model).__name__}, which has no stream().')
        if lm.tokenizer.chat_template is None:
            raise UserError(
                f'{self._path} has no chat template, as is usual for a base model. Take an instruction-tuned '
                'one, or name a template with `chat_template`.'
            )
        check_arguments(Sampling, {name: value for name, value in sampling.items() if value is not None})
        lm.warn_of_unsupported_settings()
        template = lm.chat_template(self._config)
        return Conversation(lm, template, lm.sampling(**sampling), system, max_new_tokens, seed, self._tf32)

    def for_lm_eval(
        self,
        *,
        batch_size: int = 8,
        max_length: int | None = None,
        apply_chat_template: bool = False,
        tokenizer: PathLike | None = None,
    ) -> Any:
        """The model as an ``LM`` of lm-evaluation-harness, for ``lm_eval.simple_evaluate``."""
        from imoe.integrations.lm_eval import HarnessLM

        lm = self._text_model(tokenizer)
        return HarnessLM(
            lm, batch_size, max_length, lm.chat_template(self._config) if apply_chat_template else None
        )

    def _text_model(self, tokenizer: PathLike | None, chat_template: PathLike | None = None) -> TextModel:
        if not offers(self.model, GeneratesText):
            raise UserError(f'{self._path} holds a {type(self.model).__name__}, not a language model.')
        return TextModel(self.model, with_template(self._tokenizer(tokenizer), chat_template))

    def predict(
        self,
        file: PathLike | Tensor,
        *,
        task: str | None = None,
        classes: Sequence[str] | PathLike | None = None,
        texts: Sequence[str] | PathLike | None = None,
        top_k: int | None = None,
    ) -> Any:
        """Label or caption an image or video, or rank texts against it.

        Args:
            file: Of the kind that the model was trained on, a folder of such files, or the ``pixels`` of
                one sample.
            task: Which of the model's tasks to run, if several suit.
            classes: Names to score instead of the trained ones, or a file with one on each line.
            texts: Texts to rank, or such a file.
            top_k: How many classes or texts to give. By default 5.

        Returns:
            ``caption``, or else ``classes`` or ``texts`` with their ``probabilities``, the likeliest first.
            For a folder, a list of what ``predict_each`` yields.

        Raises:
            imoe.data.vision.Unreadable: The file is missing or damaged.
        """
        if not isinstance(file, str | bytes | os.PathLike | Tensor):
            problem = 'expected a path, or the tensor that dataset.prepare(path) gives'
            raise ConfigError('file', f'found a {type(file).__name__}, {problem}. Save it as a PNG file.')
        if not isinstance(file, Tensor) and os.path.isdir(file):
            return list(self.predict_each([file], task=task, classes=classes, texts=texts, top_k=top_k))
        question = self._question(task, classes, texts, top_k)
        with self._predicting():
            pixels = file if isinstance(file, Tensor) else self._dataset(question.task).prepare(file)
            return self._answer(question, pixels)

    def predict_each(
        self,
        paths: Sequence[PathLike],
        *,
        task: str | None = None,
        classes: Sequence[str] | PathLike | None = None,
        texts: Sequence[str] | PathLike | None = None,
        top_k: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """``predict`` for files, and for the pictures or videos at any depth of folders, sorted by name.

        Yields:
            Each ``file`` with its prediction or, if it cannot be read, with the ``error``.
        """
        check_value(paths, Sequence[PathLike], 'paths')
        question = self._question(task, classes, texts, top_k)
        dataset = self._dataset(question.task)
        for file, problem in list_inputs(paths, dataset):
            if problem:
                yield {'file': file, 'error': problem}
            else:
                yield {'file': file, **self._answer_or_error(question, dataset, file)}

    def _answer_or_error(self, question: _Question, dataset: PreparesFiles, file: str) -> dict[str, Any]:
        with self._predicting():
            try:
                pixels = dataset.prepare(file)
            except UserError as error:
                return {'error': str(error)}
            except OSError as error:  # As Pillow raises in a dataset of the user's.
                return {'error': f'Cannot read {file}: {error.strerror or error}.'}
            return self._answer(question, pixels)

    @contextmanager
    def _predicting(self) -> Iterator[None]:
        with torch.no_grad(), preserving_random_state(self._device), allowing_tf32(self._tf32):
            seed_all('predict')
            yield

    def _answer(self, question: _Question, pixels: Tensor) -> dict[str, Any]:
        output = question.compute(pixels[None].to(self._device))[0]
        if question.names is None:
            return {'caption': output}
        candidates = question.names(len(output))
        best = output.softmax(-1).topk(min(question.top_k, len(candidates)))
        names = [candidates[index] for index in best.indices.tolist()]
        return {question.key: names, 'probabilities': best.values.tolist()}

    def _question(
        self,
        task: str | None,
        classes: Sequence[str] | PathLike | None,
        texts: Sequence[str] | PathLike | None,
        top_k: int | None,
    ) -> _Question:
        check_value(top_k, PositiveInt | None, 'top_k')
        options = task, _names(classes, 'classes'), _names(texts, 'texts')
        if self._last is None or self._last[0] != options:
            self._last = options, self._new_question(*options)
        question = self._last[1]
        if top_k and question.names is None:
            raise UserError(
                f'`top_k` does not apply to the task {question.task!r}, which writes one caption.'
            )
        return question._replace(top_k=top_k) if top_k else question

    def _new_question(self, task: str | None, classes: Names | None, texts: Names | None) -> _Question:
        if classes is not None and texts is not None:
            raise UserError('Give `classes` or `texts`, not both.')
        if not offers(self.model, Predicts):
            trained = {} if self._is_folder else saved_class_names(self._path)
            classifier = LogitsClassifier(self.model, trained, task, classes)
            if texts is not None:
                raise UserError(f'{self._path} holds a {type(self.model).__name__}, which ranks no `texts`.')
            return _Question(classifier, classifier.names, classifier.task)
        with under_key('texts'):
            lines = read_texts(texts) if isinstance(texts, str) else texts
        compute, names, task = self.model.prediction(task, classes, lines)
        if names is None:
            return _Question(compute, None, task)
        if len(names) < 2:
            kind = 'class' if texts is None else 'text'
            found = f'only the {kind} {names[0]!r:.80}' if names else 'no texts'
            raise UserError(f'Found {found}, expected two or more to choose from.')
        return _Question(compute, lambda count: names, task, 'classes' if texts is None else 'texts')

    def _tokenizer(self, name: PathLike | None) -> Tokenizer:
        if name not in self._tokenizers:
            self._tokenizers[name] = self._load_tokenizer(name)
        return self._tokenizers[name]

    def _load_tokenizer(self, name: PathLike | None) -> Tokenizer:
        source = source_of(self.model)
        if self._is_folder:
            with under_key('tokenizer'):
                return load_tokenizer(name or source or self._path)
        if name:  # It stands in for the run's, whose files may be gone.
            with under_key('tokenizer'):
                return with_trained_bos(load_tokenizer(name), self._config, source)
        try:
            tokenizer = trained_tokenizer(self._config, source)
        except ConfigError as error:
            raise ConfigError('tokenizer', error.problem) from None
        if tokenizer is None:
            raise UserError(f'`tokenizer` is required: the config in {self._path} names none.')
        return tokenizer

    def _dataset(self, task: str | None) -> PreparesFiles:
        if task not in self._datasets:
            dataset = image_processor(self._path) if self._is_folder else None
            if dataset is None:
                dataset = _dataset_of_run(self._config, self._path, task)
            self._datasets[task] = dataset
        return self._datasets[task]


def _names(given: Sequence[str] | PathLike | None, key: str) -> Names | None:
    if given is None:
        return None
    if isinstance(given, str | os.PathLike):
        return os.fspath(given)
    check_value(given, Sequence[str], key)
    return tuple(given)


def read_texts(path: str) -> list[str]:
    """One in each line, or the column ``text`` of a table."""
    if holds_records(path):
        return [row.cells[0] for row in read_table(path, ['text'], header=True)]
    lines = [line.strip() for line in lines_of(read_text(path)) if line.strip()]
    if lines and suffix_of(path) in ('.csv', '.tsv'):
        if 'text' in re.split(r'\s*["\t;,|]\s*', lines[0].casefold()):
            return [row.cells[0] for row in read_table(path, ['text'], header=True) if row.cells[0]]
        return [unquote(line) for line in lines]
    return lines


def _dataset_of_run(config: dict[str, Any], path: str, task: str | None) -> PreparesFiles:
    """What prepares a file as the run's evaluation did. None of the run's data is read."""
    if not config:
        raise UserError(
            f'{path} has no preprocessor_config.json, so nothing says how to prepare a file. '
            'Give Predictor.predict the pixels.'
        )
    for key in DATA_KEYS:
        data = config.get(key) or {}
        of_task = (data.get('tasks') or {}).get(task) or {}
        section = data.get('dataset') or of_task.get('dataset')
        if section:
            break
    else:
        raise UserError(f'{path} had no data for the task {task!r}, so nothing says how to prepare a file.')
    if name := recorded_class(section):
        raise UserError(
            f'{path} was trained on a {name} that was built in Python, so its transforms are unknown. '
            'Give Predictor.predict the result of dataset.prepare(file).'
        )
    with without_imports(config.get('default_scope')):
        dataset = _without_data(section, path)
    if key == 'train_data':
        logger.warning('The run had no val_data for this, so files go through its training transforms.')
    return dataset


def _without_data(section: dict[str, Any], path: str) -> PreparesFiles:
    cls = DATASETS.get(section['type'])
    if cls is None:
        raise UserError(
            f'{path} was trained on a {section["type"]}. Import its module, or name it with --import MODULE.'
        )
    cls = DATASETS.require(cls, 'dataset')  # Its adapter, if it needs one.
    if not offers(cls, PreparesFiles):
        raise UserError(
            f'{path} was trained on a {section["type"]}, which is not a built-in set of files. Give it the '
            'methods without_data(section) and prepare(path), or give Predictor.predict the pixels.'
        )
    return cls.without_data(section)
