import os

import torch
from safetensors.torch import load_file
from torch import nn

from imoe.checkpoint.standalone import read_header, save_standalone


def test_the_file_holds_the_model_and_has_the_usual_permissions(tmp_path):
    model, file = nn.Linear(2, 3), tmp_path / 'model.safetensors'
    before = os.umask(0o022)
    try:
        save_standalone(model, {'seed': 1}, file)
    finally:
        os.umask(before)
    assert file.stat().st_mode & 0o777 == 0o644
    assert read_header(file)['config'] == {'seed': 1}
    assert torch.equal(load_file(file)['weight'], model.weight)
