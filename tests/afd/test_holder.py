import gc
import hashlib
import json
import re
import struct

import numpy as np
import pytest

import npurt
from npurt import afd
from support import PYTHON, ROOT, assert_names, run

VECTORS = json.loads((ROOT / "tests/data/afd-vectors.json").read_text())["cases"]
GIB, BIG = 1 << 30, 1 << 31
DEFAULTS = dict(list(VECTORS[0]["params"].items())[:8])  # those of torch_npu's own test


@pytest.fixture
def create(device):
    window = device.empty(GIB, "int8")

    def create(**changes):
        windows = dict.fromkeys(("ffn_window", "attention_window"), window.data_ptr())
        sizes = dict.fromkeys(("ffn_window_size", "attention_window_size"), GIB)
        return afd.create_schedule_context_holder(**DEFAULTS | windows | sizes | changes)

    return create


@pytest.mark.parametrize(
    "changes",
    [
        {"session_num": 0},
        {"micro_batch_num": 0},
        {"session_num": BIG, "micro_batch_num": BIG},
        {"micro_batch_size": 0},
        {"micro_batch_num": BIG, "micro_batch_size": BIG},
        {"schedule_mode": 1, "micro_batch_num": BIG, "micro_batch_size": BIG},
        {"selected_expert_num": 0},
        {"micro_batch_size": BIG, "selected_expert_num": BIG},
        {"schedule_mode": 1, "micro_batch_size": BIG, "selected_expert_num": BIG},
        {"ffn_window": 0},
        {"ffn_window_size": 0},
        {"ffn_window_size": 511},
        {"schedule_mode": 1, "attention_window": 0},
        {"schedule_mode": 1, "attention_window_size": 0},
        {"schedule_mode": 1, "attention_window_size": 511},
        {"schedule_mode": 2},
        {"attn_to_ffn_token_size": 1023},
        {"ffn_to_attn_token_size": 400},
        # Beyond torch_npu's 18:
        {"expert_num": 0},
        {"schedule_mode": -1},
        {"session_num": 1 << 32},
        {"ffn_window": 4096},
        {"ffn_window": 2**64 - 1},
    ],
    ids=str,
)
def test_a_refusal_names_the_parameter_and_its_value(create, changes):
    with pytest.raises(RuntimeError) as caught:
        create(**changes)
    assert_names(caught.value, "{}={}".format(*list(changes.items())[-1]))


@pytest.mark.parametrize(("mode", "text"), [(0, "ffn info:"), (1, "attention info:")])
def test_both_modes_on_a_1_gib_window(create, mode, text):
    holder = create(schedule_mode=mode)
    context = holder.get_schedule_context_tensor()
    assert isinstance(holder, afd.ScheduleContextHolder) and text in holder.get_schedule_context_info()
    assert (context.shape, context.dtype) == ((1024,), np.int8) and not holder.is_stopped
    before = context.numpy()
    holder.stop_schedule()
    holder.init()
    assert np.flatnonzero(context.numpy() != before).tolist() == [128] and holder.is_stopped


def test_what_torch_npu_does_not_check_is_accepted(create):
    holder = create(attn_to_ffn_token_size=0, expert_num=1, attention_window=1, ffn_window_size=2**64 - 1)
    assert holder.get_schedule_context_fields().ffn.token_data_buf_size == 2**64 - 1 - 940_032


@pytest.mark.parametrize("case", VECTORS, ids=lambda case: case["name"])
def test_the_bytes_equal_torch_npus(npurt_runtime, case):
    device, params = npurt.Device(3), dict(case["params"])
    name = next(name for name, value in params.items() if value == "window")
    window = device.full(params[f"{name}_size"], 0x55, "uint8")
    params[name] = window.data_ptr()
    holder = afd.create_schedule_context_holder(**params)
    fields = holder.get_schedule_context_fields()
    bases = {"window": window.data_ptr(), "workspace": fields.ffn.layer_ids_buf}

    data = bytearray(holder.get_schedule_context_tensor().numpy())
    for field in case["fields"]:
        area, member = field["name"].split(".")
        assert getattr(getattr(fields, area, fields), member) == field["value"] + bases.get(field.get("base"), 0)
        if "base" in field:
            assert struct.unpack_from("<Q", data, field["offset"]) == (bases[field["base"]] + field["value"],)
            struct.pack_into("<Q", data, field["offset"], field["value"])
    assert hashlib.sha256(data).hexdigest() == case["context_sha256"]
    info = re.sub(r"\{(\w+)\+(\d+)\}", lambda match: str(bases[match[1]] + int(match[2])), case["info"])
    assert holder.get_schedule_context_info() == info

    written, rest = np.split(window.numpy(), [case["window_init_bytes"]])
    assert hashlib.sha256(written).hexdigest() == case["window_init_sha256"] and (rest == 0x55).all()
    assert device.memory_stats()["requested_bytes.all.current"] == window.nbytes + 1024 + case["workspace_size"]
    assert afd.window_size(*list(params.values())[:8]) == case["full_window_size"]
    afd.create_schedule_context_holder(**params | {f"{name}_size": case["min_window_size"]})
    with pytest.raises(RuntimeError):
        afd.create_schedule_context_holder(**params | {f"{name}_size": case["min_window_size"] - 1})


def test_the_constructor_only_stores(npurt_runtime):
    holder = afd.ScheduleContextHolder(**DEFAULTS)
    holder.stop_schedule()
    assert holder.get_schedule_context_info() == "Error: schedule context is not inited!"
    with pytest.raises(RuntimeError, match="init"):
        holder.get_schedule_context_tensor()
    with pytest.raises(TypeError, match="'3'"):
        afd.ScheduleContextHolder(**DEFAULTS | {"session_num": "3"})


def test_an_array_is_kept_alive_and_an_address_is_not(device):
    shape = (1, 1, 1, 1, 1, 1, 512, 512)
    kept = afd.create_schedule_context_holder(*shape, attention_window=device.empty(1024, "int8"))
    window = device.empty(1024, "int8")
    address = window.data_ptr()
    borrowed = afd.create_schedule_context_holder(*shape, 0, 0, address, 1024)
    del window
    gc.collect()
    kept.stop_schedule()
    afd.attention_worker_scheduler_(kept.get_schedule_context_tensor())
    with pytest.raises(npurt.ClosedError, match="window"):
        afd.attention_worker_scheduler_(borrowed.get_schedule_context_tensor())
    with pytest.raises(RuntimeError, match="live device array"):
        afd.create_schedule_context_holder(*shape, 0, 0, address, 1024)


def test_on_ascend_the_context_works_and_the_operators_say_why_not(standin, script):
    program = script("""
        window = npurt.Device(2).empty(4096, "int8")
        holder = npurt.afd.create_schedule_context_holder(0, 1, 1, 1, 1, 1, 512, 512, window.data_ptr(), 4096)
        holder.stop_schedule()
        context = holder.get_schedule_context_tensor()
        print(context.device.index, holder.is_stopped, window[:12].view("int32").numpy().tolist())
        npurt.afd.ffn_worker_scheduler_(context)
    """)
    result = run(PYTHON, program, status=1, **standin(85))
    assert result.stdout == "2 True [0, 0, 2147483647]\n"
    assert_names(result.stderr, "UnsupportedError", "windows")
