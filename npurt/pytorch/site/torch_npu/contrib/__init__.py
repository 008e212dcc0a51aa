"""`transfer_to_npu`, which takes effect when it is imported."""
