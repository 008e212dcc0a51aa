import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_device(npurt_runtime):
    """Give each test a runtime of its own, with the first device and its default stream current."""
    torch.manual_seed(0)
    yield
    torch.npu.set_stream(torch.npu.default_stream(0))


@pytest.fixture
def main():
    return torch.npu.current_stream()


@pytest.fixture
def side():
    return torch.npu.Stream()
