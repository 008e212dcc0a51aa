import ctypes
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np

from npurt.driver import (
    Capability, DeviceInfo, Driver, DriverEvent, DriverStream, address_of, apply_elementwise,
)
from npurt.errors import OutOfMemoryError

CAPACITY = 1 << 30

class ToyEvent(DriverEvent):
    def __init__(self, future):
        self.future = future

    def query(self):
        return self.future.done()

    def synchronize(self, timeout, label):
        return bool(wait([self.future], timeout).done)

class ToyStream(DriverStream):
    def __init__(self, on_failure):
        self.on_failure, self.worker = on_failure, ThreadPoolExecutor(1)
        self.last = self.worker.submit(int)
        self.last.result()

    def call(self, function, label):
        def run():
            try:
                function()
            except BaseException as error:
                self.on_failure(label, error)

        self.last = self.worker.submit(run)

    def copy(self, target, source, nbytes, kind, label):
        self.call(lambda: ctypes.memmove(target, source, nbytes), label)

    def elementwise(self, work, label):
        self.call(lambda: apply_elementwise(work), label)

    def record(self, timing):
        return ToyEvent(self.last)

    def wait(self, event, label):
        self.call(event.future.result, label)

    def query(self):
        return self.last.done()

    def synchronize(self, timeout, label):
        return ToyEvent(self.last).synchronize(timeout, label)

    def close(self):
        self.worker.shutdown(wait=False)

class ToyDriver(Driver):
    seam_version = 1
    capabilities = frozenset({Capability.HOST_ACCESS})

    def __init__(self, settings):
        super().__init__(settings)
        self.memory = {0: {}, None: {}}  # None is pinned host memory

    def device_count(self):
        return 1

    def device_info(self, device):
        return DeviceInfo("toy")

    def mem_info(self, device):
        return CAPACITY - sum(block.size for block in self.memory[device].values()), CAPACITY

    def allocate(self, device, nbytes):
        if nbytes > self.mem_info(device)[0]:
            raise OutOfMemoryError("the toy is full")
        block = np.empty(nbytes + 64, "uint8")
        address = address_of(block) // 64 * 64 + 64
        self.memory[device][address] = block
        return address

    def free(self, device, address):
        del self.memory[device][address]

    def copy_now(self, device, target, source, nbytes, kind):
        ctypes.memmove(target, source, nbytes)

    def create_stream(self, device, name, on_failure):
        return ToyStream(on_failure)
