"""Builds transformers' model from a ``config.json``, and puts imoe's modules into it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from imoe.arguments import LayerCount, check_value
from imoe.errors import UserError
from imoe.integrations.transformers.experts import NAME, register
from imoe.integrations.transformers.layout import ExpertsLayout, is_experts, layout_of
from imoe.layers import Experts, LMHead

# These say how the files were stored, or name code to run. Neither holds for the model in memory.
_NOT_OF_THE_MODEL = (
    'dtype',
    'torch_dtype',
    'quantization_config',
    'auto_map',
    'attn_implementation',
    '_attn_implementation',
    'experts_implementation',
    'gradient_checkpointing',
)


def model_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a ``config.json`` with only what describes the model."""
    return {key: copy.deepcopy(value) for key, value in config.items() if key not in _NOT_OF_THE_MODEL}


def build_causal_lm(config: Mapping[str, Any]) -> Any:
    """transformers' own causal language model, with imoe's expert op."""
    register()
    lm = build_network(config, AutoModelForCausalLM, 'causal language model', experts_implementation=NAME)
    lm.config.output_router_logits = False
    return lm


def build_network(config: Mapping[str, Any], auto_class: Any, kind: str, **options: Any) -> Any:
    """What ``auto_class`` builds, in fp32 on the default device. No code of the checkpoint's is run."""
    model_type: Any = config.get('model_type')
    is_known = isinstance(model_type, str) and model_type in CONFIG_MAPPING
    if not is_known or CONFIG_MAPPING[model_type] not in auto_class._model_mapping:
        version = transformers.__version__
        raise UserError(f'found model_type={model_type!r}, for which transformers {version} has no {kind}.')
    if 'num_hidden_layers' in config:
        check_value(config['num_hidden_layers'], LayerCount, 'num_hidden_layers')
    if model_type == 'mistral' and 'layer_types' in config:  # As AutoConfig does. Mistral would ignore them.
        model_type = 'ministral'
    config_class = CONFIG_MAPPING[model_type]
    try:
        parsed = config_class.from_dict(config_class._decode_special_floats(model_config(config)))
        return auto_class.from_config(
            parsed,
            dtype=torch.float32,
            attn_implementation=None,
            trust_remote_code=False,
            **options,
        )
    except (MemoryError, RuntimeError):
        raise
    except Exception as error:  # Its checks raise many types, and a bad size fails wherever it is first used.
        raise UserError(f'transformers cannot build this {model_type}: {error}') from error


def replace_experts(lm: nn.Module) -> dict[str, ExpertsLayout]:
    """Make ``Experts`` of the modules that the fused op can compute, and return their layouts by name."""
    layouts = {}
    for name, module in list(lm.named_modules()):
        if is_experts(module) and _fits_experts(module, layout_of(module)):
            layouts[name] = layout_of(module)
            lm.set_submodule(name, _as_experts(module, layouts[name]))
    return layouts


def replace_head(lm: Any) -> None:
    """Give the model an ``LMHead`` with the weight of its plain linear head."""
    old = lm.get_output_embeddings()
    with torch.device('meta'):
        head = LMHead(old.in_features, old.out_features)
    head.weight = old.weight
    lm.set_output_embeddings(head)


def block_names(lm: Any) -> list[str]:
    """The decoder layers: the outermost modules that transformers would checkpoint or keep on one device."""
    names: list[str] = []
    for name, module in lm.named_modules():
        is_layer = isinstance(module, GradientCheckpointingLayer)
        is_layer |= type(module).__name__ in lm._no_split_modules
        is_listed = name.rpartition('.')[2].isdigit()
        if is_layer and is_listed and not (names and name.startswith(f'{names[-1]}.')):
            names.append(name)
    return names


def initialize(module: nn.Module, owner: Any) -> None:
    """Set the tensors within ``module`` as ``owner``, the nearest model around it, would. Children go first.

    Modules that are wholly on the meta device are skipped.
    """
    if all(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
        return
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        initialize(child, owner)
    if not isinstance(module, Experts):
        owner._init_weights(module)
        return
    for name, parameter in module.named_parameters():
        if name.endswith('bias'):
            parameter.zero_()
        else:
            parameter.normal_(std=getattr(owner.config, 'initializer_range', None) or 0.02)


def _fits_experts(module: nn.Module, layout: ExpertsLayout) -> bool:
    if layout.gate is None or module.state_dict().keys() != set(layout.names.values()):
        return False
    return len({len(tensor) for tensor in module.parameters()}) == 1


def _as_experts(module: nn.Module, layout: ExpertsLayout) -> Experts:
    assert layout.gate is not None
    tensors = layout.own_tensors(module)
    count, hidden_size, ffn_hidden_size = tensors['down_weight'].shape
    with torch.device('meta'):
        experts = Experts(
            hidden_size, ffn_hidden_size, count, bias='up_bias' in tensors, **layout.gate._asdict()
        )
    for name, tensor in tensors.items():
        setattr(experts, name, nn.Parameter(tensor.detach().contiguous()))
    experts.register_forward_pre_hook(_drop_absent_experts)
    return experts


def _drop_absent_experts(experts: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """In transformers, an id past the last expert means none."""
    x, ids, weights = inputs
    return x, ids, weights, ids < len(experts.down_weight)
