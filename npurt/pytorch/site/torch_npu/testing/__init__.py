"""The part of torch_npu's test support that tests outside its own repository use."""
