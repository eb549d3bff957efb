"""Exchanging arrays with PyTorch."""

import io

import numpy as np
import pytest

import gpuweights as gw
from tests.support.environment import DEMO, import_or_skip

torch = import_or_skip("torch")


def test_loaded_array_shares_memory_with_torch():
    array = gw.load(DEMO / "lenet5.wts")["fc3.bias"]
    torch.from_dlpack(array)[0] = 42
    assert array[0] == 42


@pytest.mark.parametrize("format", ["wts", "safetensors", "npz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_round_trips_with_its_shapes(format, dtype):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 4, (2, 3)), torch.nn.BatchNorm2d(4))
    state = module.to(dtype, memory_format=torch.channels_last).state_dict(keep_vars=True)
    gw.save(state, output := io.BytesIO(), format=format)
    actual = gw.load(output.getvalue(), arch=state)
    assert list(actual) == list(state)
    for name, tensor in state.items():
        np.testing.assert_array_equal(actual[name].astype("f4"), tensor.detach().float().numpy())


def test_model_accepts_torch_tensor():
    model = gw.load_model(DEMO / "lenet5.wts", arch="lenet5-max")
    x = torch.rand(2, 1, 32, 32, requires_grad=True).transpose(2, 3)
    np.testing.assert_array_equal(model(x), model(x.detach().numpy().copy()))
