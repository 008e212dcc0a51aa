"""transformers' `generate()` and `Trainer` give the CPU's tokens and losses, where that library is installed."""

import copy

import pytest
import torch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def model(transformers):
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, pad_token_id=0)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_generate_gives_the_cpu_s_tokens(model, options):
    prompts = torch.randint(3, 99, (2, 6))
    prompts[0, :2] = 0

    def generate(device):
        tokens = prompts.to(device)
        return model.to(device).generate(tokens, attention_mask=tokens != 0, max_new_tokens=6, **options).tolist()

    assert generate("cpu") == generate("npu")


def test_the_trainer_reaches_the_cpu_s_losses(transformers, model, tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": row, "labels": row} for row in torch.randint(3, 99, (16, 8))]

    def train(device):
        steps = {"max_steps": 3, "logging_steps": 1, "save_steps": 2, "learning_rate": 0.01}
        arguments = transformers.TrainingArguments(str(tmp_path / device), use_cpu=device == "cpu", **steps)
        trainer = transformers.Trainer(copy.deepcopy(model), arguments, train_dataset=data)
        trainer.train()
        assert trainer.model.device.type == device
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert train("npu") == pytest.approx(train("cpu"), abs=1e-3)
