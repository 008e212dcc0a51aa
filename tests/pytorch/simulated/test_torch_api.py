"""The functions and classes of `torch.npu` and `torch.accelerator`."""

import ctypes
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import npurt
import torch_npu
from npurt.pytorch import get_stream
from npurt.testing import hold

MIB = 1 << 20


@pytest.mark.parametrize(("chip", "name", "soc"), [("generic", "Ascend910B2", 221), ("a3", "Ascend910_9391", 250)])
def test_a_device_follows_the_simulators_settings(monkeypatch, chip, name, soc):
    monkeypatch.setenv("NPURT_CPU_CHIP", chip)
    monkeypatch.setenv("NPURT_CPU_MEMORY", "2GiB")
    properties = torch.npu.get_device_properties("npu:1")
    assert (properties.name, properties.total_memory) == (name, 2 << 30)
    assert (torch.npu.get_device_name(), torch.npu.get_soc_version()) == (name, soc)
    assert torch.npu.mem_get_info() == (2 << 30, 2 << 30)


def test_versions_of_the_toolkit_compare_as_numbers():
    is_at_least = torch.npu.utils._is_gte_cann_version
    assert is_at_least(torch.npu.utils.get_cann_version()) and is_at_least("8.3.RC1")
    assert not is_at_least("10.0.0")


def test_a_submodule_is_one_object_under_both_names():
    from torch.npu.streams import Stream

    assert Stream is torch_npu.npu.Stream


def test_an_option_that_would_change_the_kernels_warns():
    torch.npu.set_compile_mode(jit_compile=False)
    torch.npu.config.allow_internal_format = False
    with pytest.warns(npurt.ConfigWarning, match="matmul.allow_hf32 = True has no effect"):
        torch.npu.matmul.allow_hf32 = True
    assert torch.npu.matmul.allow_hf32


def test_statistics_follow_a_tensor():
    x = torch.empty(MIB - 8, device="npu:1")  # a block has 32 bytes of padding
    assert torch.npu.memory_allocated(1) == torch.npu.memory_stats_as_nested_dict(1)["active_bytes"]["all"]["current"]
    assert (torch.npu.memory_allocated(1), torch.npu.memory_reserved(1)) == (4 * MIB, 20 * MIB)
    assert [segment["device"] for segment in torch.npu.memory_snapshot()] == [1]
    assert "Largest holders" in torch.npu.memory_summary(1)
    assert "Largest holders" not in torch.npu.memory_summary(1, abbreviated=True)
    del x
    torch.npu.empty_cache()
    assert (torch.npu.memory_reserved(1), torch.npu.max_memory_allocated(1)) == (0, 4 * MIB)


def test_the_random_state_of_every_device_is_restored():
    torch.npu.seed_all()
    states = torch.npu.get_rng_state_all()
    first = [torch.rand(4, device=device).tolist() for device in ("npu:0", "npu:1")]
    torch.npu.set_rng_state_all(states)
    assert [torch.rand(4, device=device).tolist() for device in ("npu:0", "npu:1")] == first


def test_default_generators_are_those_that_operators_use():
    assert len(torch.npu.default_generators) == torch.npu.device_count()
    torch.npu.default_generators[1].manual_seed(7)
    own = torch.Generator("npu:1").manual_seed(7)
    assert torch.rand(4, device="npu:1").tolist() == torch.rand(4, device="npu:1", generator=own).tolist()
    assert torch.npu._get_rng_state_offset(1) == own.get_offset() > 0


def test_the_accelerator_interface_reads_the_same_allocators():
    torch.empty(8, device="npu"), torch.empty(8, pin_memory=True)
    assert torch.accelerator.memory_stats() == torch.npu.memory_stats()
    assert torch.accelerator.get_memory_info() == torch.npu.mem_get_info()
    assert torch.accelerator.memory._snapshot() == torch.npu.memory._snapshot()
    assert torch.accelerator.memory_reserved() and torch.npu.host_memory_stats()["allocated_bytes.current"]
    torch.accelerator.empty_cache()
    torch.accelerator.memory.empty_host_cache()
    torch.accelerator.reset_peak_memory_stats()
    assert torch.accelerator.max_memory_reserved() == torch.npu.host_memory_stats()["allocated_bytes.current"] == 0


def test_a_dumped_snapshot_has_each_devices_history_and_replaces_no_other_file(tmp_path):
    torch.npu.memory._record_memory_history()
    torch.empty(8, device="npu:1")
    path = tmp_path / "memory.pickle"
    torch.npu.memory._dump_snapshot(path)
    traces = pickle.loads(path.read_bytes())["device_traces"]
    assert traces[0] == []
    assert [entry["action"] for entry in traces[1]] == ["segment_alloc", "alloc", "free_requested", "free_completed"]
    assert traces[1][1]["frames"][0]["filename"] == __file__
    path.write_text("notes")
    with pytest.raises(FileExistsError):
        torch.npu.memory._dump_snapshot(path)


def test_allocator_settings_change_while_the_program_runs():
    torch.empty(100 * MIB, dtype=torch.uint8, device="npu")
    torch.npu.memory._set_allocator_settings("max_split_size_mb:50")
    torch.empty(8 * MIB, dtype=torch.uint8, device="npu")
    assert torch.npu.memory_stats()["segment.all.current"] == 2
    torch.npu.empty_cache()
    assert torch.npu.memory_stats()["oversize_segments.current"] == 0
    with pytest.raises(npurt.ConfigError, match="page_size"):
        torch.npu.memory._set_allocator_settings("page_size:1g")


def test_only_a_device_without_memory_switches_to_expandable_segments():
    torch.npu.empty_cache()
    tensors = [torch.ones(1, device="npu:0")]
    with pytest.warns(npurt.ConfigWarning, match="npu:0 keeps its allocator settings"):
        torch.npu.memory._set_allocator_settings("expandable_segments:True")
    tensors.append(torch.ones(1, device="npu:1"))
    assert [segment["is_expandable"] for segment in torch.npu.memory_snapshot()] == [False, True]


def test_the_memory_fraction_limits_allocations():
    torch.npu.set_per_process_memory_fraction(0.001)
    assert torch.npu.get_per_process_memory_fraction() == 0.001
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 * MIB, device="npu")


def test_raw_memory_is_held_until_it_is_deleted(side):
    address = torch.npu.caching_allocator_alloc(100, stream=side)
    assert torch.npu.memory_allocated() == 512
    assert [segment["stream"] for segment in torch.npu.memory_snapshot()] == [side.npu_stream]
    torch.npu.caching_allocator_delete(address)
    assert torch.npu.memory_allocated() == 0
    with pytest.raises(RuntimeError, match="already deleted"):
        torch.npu.caching_allocator_delete(address)


def test_a_stream_is_rebuilt_from_its_numbers_and_forged_ones_are_refused():
    stream = torch.npu.Stream(1, priority=-1)
    numbers = {"stream_id": stream.stream_id, "device_index": 1, "device_type": stream.device_type}
    assert torch.npu.Stream(**numbers) == stream
    assert (stream.priority, torch.npu.Stream().priority) == (-1, 0)
    for name in numbers:
        with pytest.raises(RuntimeError):
            torch.npu.Stream(**numbers | {name: numbers[name] + 1})


def test_an_external_stream_is_checked_like_any_other():
    handle = ctypes.c_void_p()
    assert torch.npu.npurt().npuStreamCreate(ctypes.addressof(handle)) == 0
    stream = torch.npu.ExternalStream(handle.value)
    with torch.npu.stream(stream):
        x = torch.ones(2, device="npu")
    with pytest.raises(npurt.RaceError):
        x.tolist()
    stream.record_event().synchronize()
    assert x.tolist() == [1, 1]
    assert torch.npu.npurt().npuStreamDestroy(stream.npu_stream) == 0
    with pytest.raises(RuntimeError, match="not the handle of a simulated stream"):
        torch.npu.ExternalStream(1 << 40)


def test_sleep_is_work_on_the_current_stream(main):
    start, end = torch.npu.Event(enable_timing=True), torch.npu.Event(enable_timing=True)
    with hold(get_stream(0).stream):
        start.record()
        torch.npu._sleep(1_800_000)
        end.record()
    main.synchronize()
    assert start.elapsed_time(end) >= 1


def _poll(stream):
    while not stream.query():
        pass


@pytest.mark.parametrize(
    "wait",
    [
        lambda stream: stream.synchronize(),
        lambda stream: stream.record_event().synchronize(),
        lambda stream: _poll(stream.record_event()),
        lambda stream: torch.accelerator.synchronize(),
        _poll,
    ],
)
def test_torchs_own_streams_and_events_raise_a_failure_at_once(wait):
    x, index = torch.ones(2, device="npu"), torch.tensor([5], device="npu")
    with hold(get_stream(0).stream):
        x.index_select(0, index)
    with pytest.raises(npurt.KernelError, match="index_select"):
        wait(torch.accelerator.current_stream())


def test_legacy_classes_make_convert_and_recognize_tensors():
    x = torch.npu.LongTensor([1, 2])
    assert (x.type(), x.tolist()) == ("torch.npu.LongTensor", [1, 2])
    assert isinstance(torch.ones(2).type(torch.npu.HalfTensor), torch.npu.HalfTensor)
    assert not isinstance(x, torch.npu.FloatTensor) and not isinstance(x.cpu(), torch.npu.LongTensor)
    assert torch.npu.FloatTensor(2, 3, device=1).device == torch.device("npu:1")
    assert pickle.loads(pickle.dumps(torch.npu.FloatTensor)) is torch.npu.FloatTensor


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
def test_storages_are_made_from_sizes_and_sequences():
    assert torch.UntypedStorage(np.int64(4), device="npu").nbytes() == 4
    assert torch.UntypedStorage(size=4, device="npu").nbytes() == 4
    assert torch.UntypedStorage(b"ab", device="npu").tolist() == [97, 98]
    storage = torch.npu.IntStorage([1, 2])
    assert (storage.device.type, storage.dtype, storage.tolist()) == ("npu", torch.int32, [1, 2])


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(("location", "device"), [(None, "npu:1"), ("npu", "npu:0"), ("cpu", "cpu")])
def test_saved_views_load_sharing_one_storage(is_zip, location, device):
    x, file = torch.arange(4, device="npu:1"), io.BytesIO()
    torch.save([x, x[2:]], file, _use_new_zipfile_serialization=is_zip)
    whole, tail = torch.load(io.BytesIO(file.getvalue()), map_location=location)
    tail.zero_()
    assert (str(whole.device), whole.tolist()) == (device, [0, 1, 0, 0])


def test_dlpack_shares_memory_that_the_importer_cannot_resize():
    x = torch.zeros(2, device="npu:1")
    y = torch.from_dlpack(x).add_(1)
    assert (y.device, x.tolist()) == (x.device, [1, 1])
    with pytest.raises(RuntimeError, match="not resizable"):
        y.resize_(3)


def test_a_lazy_clone_is_independent():
    x = torch.ones(2, device="npu")
    assert (x._lazy_clone().add_(1).tolist(), x.tolist()) == ([2, 2], [1, 1])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: x.to_sparse(), "no sparse"),
        (lambda x: x.to_sparse_csr(), "no sparse"),
        (lambda x: x.cpu().to_sparse().npu(), "no sparse"),
        (lambda x: torch.empty(2, 2, layout=torch.sparse_csr, device="npu"), "no sparse"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "no quantized"),
        (lambda x: torch.nested.nested_tensor([x, x]), "layout=torch.jagged"),
        (ForkingPickler.dumps, r"send tensor.cpu\(\)"),
        (lambda x: x.untyped_storage().byteswap(x.dtype), "cannot swap"),
        (lambda x: torch.npu.MemPool(), "MemPool is not in"),
        (lambda x: torch.npu.utilization(), "only on hardware"),
    ],
)
def test_what_is_not_simulated_is_refused_clearly(call, words):
    with pytest.raises(NotImplementedError, match=words):
        call(torch.ones(2, 2, device="npu"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@torch.no_grad()
def test_an_encoder_infers_on_a_padded_batch_without_nested_tensors():
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    x, is_padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, False, False]])
    expected = encoder(x, src_key_padding_mask=is_padding)
    result = encoder.npu()(x.npu(), src_key_padding_mask=is_padding.npu()).cpu()
    torch.testing.assert_close(result[~is_padding], expected[~is_padding])


def test_a_storages_size_is_counted_in_elements():
    assert torch_npu.get_storage_size(torch.empty(2, 3, device="npu")[0]) == 6


def test_an_in_place_foreach_takes_tensors_of_several_devices():
    tensors = [torch.ones(2, device="npu:0"), torch.ones(()), torch.ones(1, device="npu:1")]
    torch._foreach_add_(tensors, 1)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], 2, [2]]
