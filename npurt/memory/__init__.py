"""Caching allocators: bookkeeping over the seam, with torch_npu's rules and statistics. Internal."""
