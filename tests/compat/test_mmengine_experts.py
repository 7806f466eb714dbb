"""``upcycle`` on a ``BaseModel`` with mmcv's ``FFN``."""

import pytest
import torch
from torch import nn

import imoe
from imoe.builder import evaluate_checkpoint
from tests.toys import records

mm = pytest.importorskip('tests.compat.mm_classes', reason="MMEngine's hooks need OpenCV")


@mm.MODELS.register_module()
class BlotModelWithFFN(mm.BlotModel):
    def __init__(self, data_preprocessor):
        from mmcv.cnn.bricks.transformer import FFN

        super().__init__(data_preprocessor, dict(type='Normal', layer='Linear', std=0.5, bias=0.1))
        self.backbone = nn.Sequential(self.backbone, FFN(16, 8))


def test_the_experts_start_from_init_cfg_and_are_balanced(tmp_path):
    model = dict(type='BlotModelWithFFN', data_preprocessor=mm.MODEL['data_preprocessor'])
    upcycle = dict(targets=['backbone.1'], num_experts=4, top_k=2)
    config = mm.native_config(tmp_path / 'experts', model=model, custom_hooks=None, total_epochs=1)
    imoe.train(config | dict(work_dir=str(tmp_path / 'dense')))
    runner = imoe.train(config | dict(upcycle=upcycle))

    dense, first = (records(tmp_path / name, 'train')[0] for name in ('dense', 'experts'))
    assert first['moe_aux_loss'] > 0.01
    assert first['loss'] - first['moe_aux_loss'] == pytest.approx(dense['loss'], abs=1e-5)
    assert list(first['expert_load']) == ['backbone.1.layers.moe']
    scores = evaluate_checkpoint(config | dict(upcycle=upcycle), tmp_path / 'experts')
    assert scores['blot/score'] == pytest.approx(runner.val_metrics['blot/score'])
    torch.testing.assert_close(imoe.load_model(tmp_path / 'experts').state_dict(), runner.model.state_dict())
