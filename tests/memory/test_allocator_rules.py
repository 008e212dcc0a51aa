import json
import pickle
import threading
from pathlib import Path

import pytest

import npurt
from npurt import ops
from npurt.testing import fresh_runtime, hold
from support import MIB, ROOT, assert_names, here, need_module

TRACES = json.loads((ROOT / "tests/data/allocator-traces.json").read_text())["traces"]


def conf(text, **settings):
    return pytest.mark.npurt(alloc_conf=text, **settings)


def take(device, megabytes, stream=None):
    """Allocate an array whose block has exactly this size."""
    return device.empty(int(megabytes * MIB) - 32, "uint8", stream=stream)


def stat(device, name):
    stats = device.memory_stats()
    return stats[name if name in stats else f"{name}.all.current"]


@pytest.mark.parametrize("names_stream", [False, True])
@pytest.mark.parametrize("trace", TRACES, ids=lambda trace: trace["name"])
def test_a_trace_of_torch_npu(trace, names_stream):
    with fresh_runtime(alloc_conf=trace["conf"]):
        device, live, is_host = npurt.Device(0), {}, trace["kind"] == "host"
        stream = device.default_stream if names_stream else None
        for step in trace["steps"]:
            if step["op"] == "alloc" and is_host:
                live[step["id"]] = npurt.empty_pinned(step["bytes"], "uint8")
            elif step["op"] == "alloc":
                live[step["id"]] = device.empty(step["bytes"], "uint8", stream=stream)
            elif step["op"] == "free":
                del live[step["id"]]
            elif step["op"] == "empty_cache":
                npurt.host_empty_cache() if is_host else device.empty_cache()
            else:
                stats = npurt.host_memory_stats() if is_host else device.memory_stats()
                assert {key: stats[key] for key in step["stats"]} == step["stats"]


def test_the_keys_and_their_resets(device):
    take(device, 3)
    npurt.empty_pinned(MIB, "uint8")
    npurt.empty_pinned(2 * MIB, "uint8")
    device_stats, host_stats = device.memory_stats(), npurt.host_memory_stats()
    assert (len(device_stats), len(host_stats)) == (123, 28) and list(device_stats) == sorted(device_stats)
    assert (device_stats["allocated_bytes.large_pool.peak"], device_stats["max_split_size"]) == (3 * MIB, -1)
    assert (host_stats["active_bytes.peak"], host_stats["host_alloc_time.count"]) == (3 * MIB, 2)
    device.reset_peak_memory_stats()
    npurt.reset_peak_host_memory_stats()
    assert stat(device, "allocated_bytes.all.peak") == npurt.host_memory_stats()["active_bytes.peak"] == 0
    device.reset_accumulated_memory_stats()
    npurt.reset_accumulated_host_memory_stats()
    stats = device.memory_stats() | npurt.host_memory_stats()
    assert not any(value for key, value in stats.items() if key.endswith(("freed", ".allocated", "count", "_alloc")))
    assert stat(device, "reserved_bytes") == 20 * MIB


def test_a_stream_reuses_its_own_blocks_at_once_and_no_others(device, stream, other):
    with hold(stream):
        first = ops.fill(take(device, 1, stream), 1, stream=stream).data_ptr()
        assert stat(device, "active") == 0
        assert first not in (take(device, 1, other).data_ptr(), take(device, 1).data_ptr())
        assert take(device, 1, stream).data_ptr() == first


@pytest.mark.parametrize("owner_waits", [False, True])
def test_a_block_stays_pending_until_other_streams_are_past_it(device, stream, other, owner_waits):
    x, out = device.full(100, 2, stream=stream), device.empty(100)
    address = x.data_ptr()
    other.wait(stream)
    with hold(other):
        out.copy_from(x, stream=other)
        if owner_waits:
            stream.wait(other)
        del x
        assert stat(device, "active") - stat(device, "allocation") == (not owner_waits)
        successor = device.full(100, -1, stream=stream)
        assert (successor.data_ptr() == address) == owner_waits
    assert set(out.numpy(stream=other)) == {2}
    del successor
    assert device.empty(100, stream=stream).data_ptr() == address


@conf("multi_stream_lazy_reclaim:True")
def test_lazy_reclaim_polls_only_after_a_failed_search(device, stream):
    with hold(stream):
        ops.fill(take(device, 12), 0, stream=stream)
        small = take(device, 1)
    stream.synchronize()
    take(device, 1)
    assert stat(device, "active_bytes") == 13 * MIB
    assert take(device, 12).size > small.size and stat(device, "reserved_bytes") == 14 * MIB


@pytest.mark.parametrize(
    ("text", "request_mb", "block_mb", "reserved_mb"),
    [
        ("", 11, 12, 12),
        ("large_segment_size_mb:50", 2, 2, 50),
        ("page_size:1g", 2, 2, 1024),
        ("expandable_segments:True,segment_size_mb:40", 41, 41, 80),
        ("expandable_segments:True,segment_size_mb:40,large_segment_size_mb:30", 41, 41, 60),
        ("roundup_power2_divisions:[2:1,8:2,>:4]", 9, 12, 12),
        ("roundup_power2_divisions:[2:1,8:2,>:4]", 17, 20, 20),
        ("roundup_power2_divisions:[2:8,8:2,>:4]", 5.25, 5.25, 20),
        (" expandable_segments : True , ", 3, 3, 20),
    ],
)
def test_sizes_under_each_option(text, request_mb, block_mb, reserved_mb):
    with fresh_runtime(alloc_conf=text):
        x = take(npurt.Device(0), request_mb)
        sizes = stat(x.device, "allocated_bytes"), stat(x.device, "reserved_bytes")
        assert sizes == (block_mb * MIB, reserved_mb * MIB)


@pytest.mark.parametrize(("kilobytes", "gap"), [(0, 0), (4, 3584), (12, 3584), (16, 15872)])
def test_base_address_alignment(kilobytes, gap):
    with fresh_runtime(alloc_conf=f"expandable_segments:True,base_addr_aligned_kb:{kilobytes}"):
        first, second = npurt.Device(0).empty(2 * MIB, "uint8"), npurt.Device(0).empty(2 * MIB, "uint8")
        assert second.data_ptr() - first.data_ptr() == 2 * MIB + 512 + gap


@conf("max_split_size_mb:32,max_non_split_rounding_mb:40")
def test_an_oversize_block_is_reused_within_the_rounding(device):
    take(device, 80)
    x = take(device, 42)
    assert stat(device, "allocated_bytes") == stat(device, "reserved_bytes") == 80 * MIB
    del x
    take(device, 40)
    assert stat(device, "reserved_bytes") == 120 * MIB


@conf("garbage_collection_threshold:0.5,per_process_memory_fraction:0.5", cpu_memory="400M")
def test_garbage_collection_releases_the_oldest_segments(device):
    arrays = [take(device, 2), take(device, 40), take(device, 42), take(device, 44)]
    for _ in range(3):
        del arrays[1]
        take(device, 2)  # a search, which ages what is free
    take(device, 60)
    assert sorted(segment["total_size"] // MIB for segment in device.memory_snapshot()) == [20, 44, 60]


@conf("max_split_size_mb:32", cpu_memory="200M")
def test_oversize_segments_go_before_the_whole_cache(device):
    _ = take(device, 2), take(device, 60), take(device, 100)
    del _
    take(device, 36)
    assert (stat(device, "reserved_bytes"), stat(device, "num_alloc_retries")) == (156 * MIB, 0)


@pytest.mark.parametrize("text", ["", "expandable_segments:True"])
def test_out_of_memory_says_what_is_held_and_leaves_the_device_usable(text):
    with fresh_runtime(alloc_conf=text, cpu_memory="100M"):
        device = npurt.Device(0)
        kept = ops.fill(take(device, 40), 1)
        for size in (70 * MIB, 1 << 61):
            with pytest.raises(npurt.OutOfMemoryError) as caught:
                device.empty(size, "uint8")
            parts = "out of memory", "100.00 MiB total", "40.00 MiB allocated", "40.00 MiB reserved", "0 bytes pending"
            assert_names(caught.value, "Tried to allocate", "NPURT_CPU_MEMORY", *parts)
        assert (stat(device, "num_ooms"), stat(device, "num_alloc_retries")) == (1, 1)
        assert take(device, 60).size and kept.numpy().all()


@conf("per_process_memory_fraction:0.1,throw_on_npumalloc_oom:True", cpu_memory="100M")
def test_a_rejection_is_counted_apart_from_running_out_of_memory(device):
    device.set_memory_fraction(1)
    with pytest.raises(npurt.OutOfMemoryError):
        take(device, 12)
    assert (stat(device, "num_oom_rejections"), stat(device, "num_ooms")) == (1, 0)


@conf("", cpu_memory="20M")
def test_the_retry_finds_a_block_that_its_wait_has_freed(device, stream):
    gate, kept = threading.Event(), take(device, 8)
    npurt.kernel(writes="x")(lambda x: gate.wait())(take(device, 8), stream=stream)
    driver_stream = stream._state.handle
    synchronize = driver_stream.synchronize
    driver_stream.synchronize = lambda *args: gate.set() or synchronize(*args)
    assert take(device, 8).data_ptr() == kept.data_ptr() + 8 * MIB
    assert stat(device, "num_alloc_retries") == 1


@conf("expandable_segments:True", cpu_memory="64M")
def test_expandable_segments_stay_within_the_cap(device):
    device.set_memory_fraction(0.25)
    with pytest.raises(npurt.OutOfMemoryError, match="16.00 MiB allowed"):
        take(device, 10)


@conf("max_split_size_mb:20")
def test_a_standard_segment_as_large_as_the_split_limit_is_reused(device):
    for _ in range(3):
        take(device, 2)
    assert stat(device, "reserved_bytes") == 20 * MIB


@conf("pinned_max_round_threshold_mb:1")
def test_a_cached_pinned_block_is_never_too_small(npurt_runtime):
    npurt.empty_pinned(70 * MIB, "uint8")
    larger = npurt.empty_pinned(120 * MIB, "uint8")
    assert npurt.host_memory_stats()["active_bytes.current"] == larger.nbytes


@pytest.mark.parametrize(
    "text",
    [
        "colour:red",
        "max_split_size_mb:19",
        "max_split_size_mb:64abc",
        "max_split_size_mb:-1",
        "max_split_size_mb=64",
        "max_split_size_mb:32,large_segment_size_mb:40",
        "max_split_size_mb:64,expandable_segments:True",
        "expandable_segments:",
        "expandable_segments:true",
        "expandable_segments:True;page_size:1g",
        "garbage_collection_threshold:1",
        "roundup_power2_divisions:3",
        "roundup_power2_divisions:[3:2]",
        "base_addr_aligned_kb:17",
    ],
)
def test_a_bad_string_names_its_option(text):
    with fresh_runtime(PYTORCH_NPU_ALLOC_CONF=text), pytest.raises(npurt.ConfigError) as caught:
        npurt.Device(0).empty(1)
    assert text.replace("=", ":").partition(":")[0] in str(caught.value).partition("': ")[2]


@conf("pinned_use_background_threads:True")
def test_an_option_without_effect_warns_once(device):
    with pytest.warns(npurt.ConfigWarning, match="pinned_use_background_threads"):
        device.empty(1)
    npurt.Device(1).empty(1)
    npurt.empty_pinned(1)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


@pytest.mark.parametrize("text", ["", "expandable_segments:True,pin_memory_expandable_segments:True"])
def test_emptying_the_caches_returns_pages_to_the_system(text):
    with fresh_runtime(alloc_conf=text):
        npurt.Device(0).full(128 * MIB, 1, "uint8")
        npurt.empty_pinned(128 * MIB, "uint8")[...] = 1
        before = resident_bytes()
        npurt.Device(0).empty_cache()
        npurt.host_empty_cache()
        assert before - resident_bytes() > 240 * MIB


@pytest.mark.parametrize("text", ["", "expandable_segments:True"])
def test_the_snapshot_opens_in_pytorchs_viewer(text, tmp_path):
    need_module("torch")
    from torch.cuda import _memory_viz as viewer

    with fresh_runtime(alloc_conf=text):
        device = npurt.Device(1)
        device.record_memory_history()
        x, line = device.empty(3 * MIB, "uint8"), here()
        take(device, 0.5, device.default_stream)
        device.dump_memory_snapshot(tmp_path / "snapshot.pickle")
        assert_names(device.memory_summary(), "3.00 MiB", "22.00 MiB", line)
        del x
    snapshot = pickle.loads((tmp_path / "snapshot.pickle").read_bytes())
    for segment in snapshot["segments"]:
        assert sum(block["size"] for block in segment["blocks"]) == segment["total_size"]
    assert "total_reserved: 22.0MiB" in viewer.segsum(snapshot)
    assert "3.0MiB" in viewer.trace(snapshot)
    assert line.rpartition("/")[2] in viewer.memory(snapshot, format_flamegraph=str)
    assert "<html" in viewer.trace_plot(snapshot)


def test_what_closed_streams_cached_does_not_pile_up(device):
    for _ in range(40):
        with device.create_stream() as stream:
            take(device, 4, stream)
    assert stat(device, "reserved_bytes.all.peak") <= 280 * MIB
