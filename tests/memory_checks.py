"""What must hold of the allocators at any moment."""

import npurt


def assert_statistics_equal_blocks(device, live):
    stats, segments = device.memory_stats(), device.memory_snapshot()
    blocks = [block for segment in segments for block in segment["blocks"]]
    held = [block for block in blocks if block["state"] == "active_allocated"]
    active = [block for block in blocks if block["state"] != "inactive"]
    split = [
        block
        for segment in segments
        for block in segment["blocks"]
        if block["state"] == "inactive" and len(segment["blocks"]) > 1 and not segment["is_expandable"]
    ]
    assert {block["address"] for block in held} == {x.data_ptr() for x in live}
    for count, size, chosen in [
        ("allocation", "allocated_bytes", held),
        ("active", "active_bytes", active),
        ("inactive_split", "inactive_split_bytes", split),
    ]:
        assert stats[f"{count}.all.current"] == len(chosen)
        assert stats[f"{size}.all.current"] == sum(block["size"] for block in chosen)
    assert stats["requested_bytes.all.current"] == sum(block["requested_size"] for block in active)
    assert stats["reserved_bytes.all.current"] == sum(block["size"] for block in blocks)
    assert stats["reserved_bytes.all.current"] == device.mem_info()[1] - device.mem_info()[0]


def assert_nothing_is_left(device):
    device.empty_cache()
    npurt.host_empty_cache()
    free, total = device.mem_info()
    assert free == total
    for stats in (device.memory_stats(), npurt.host_memory_stats()):
        assert not {key: value for key, value in stats.items() if key.endswith("current") and value}
