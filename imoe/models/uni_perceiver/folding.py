"""Merge a model's experts for one task, once and for all."""

from typing import TYPE_CHECKING, Any

import torch

from imoe.errors import UserError
from imoe.layers import Gate
from imoe.layers.conditional import folded_state
from imoe.layers.modules import in_evaluation_mode
from imoe.models.uni_perceiver.task import Task

if TYPE_CHECKING:
    from imoe.models.uni_perceiver.model import UniPerceiver


def fold(model: 'UniPerceiver', task: Task) -> 'UniPerceiver':
    """The dense model for ``task``. Where inputs and candidates use other experts, each gets a block."""
    gates = {
        name: [m for m in block.modules() if isinstance(m, Gate)] for name, block in model.layers.items()
    }
    routed = {name: found[0] for name, found in gates.items() if found}
    if not routed:
        raise UserError('The model has no experts to fold: it is dense already.')
    gate = next(iter(routed.values()))
    if gate.reads_tokens:
        raise UserError(
            f'Experts chosen by {gate.condition} differ from token to token, and cannot be folded.'
        )
    if task.mixes_attributes and gate.condition != 'task':
        raise UserError(
            f'The task {task.name!r} cannot be folded: the parts of its input use different experts.'
        )
    doubled = sorted({*model.target_layers, *(() if gate.condition == 'task' else routed)}, key=int)

    with in_evaluation_mode(model):
        state = folded_state(model, model.condition(task, [task.input_attributes], [1]))
        for name in doubled:
            block = (model.target_layers if name in model.target_layers else model.layers)[name]
            targets = folded_state(block, model.condition(task, [task.target_attributes], [1]))
            state |= {f'target_layers.{name}.{key}': tensor.clone() for key, tensor in targets.items()}
    tasks = {task.name: model.arguments['tasks'][task.name]}
    changes = dict[str, Any](moe=None, tasks=tasks, target_layers=[*map(int, doubled)])
    with torch.device('meta'):
        dense = type(model)(**model.arguments | changes)
    dense.load_state_dict({name: state[name] for name in dense.state_dict()}, assign=True)
    return dense.eval()
