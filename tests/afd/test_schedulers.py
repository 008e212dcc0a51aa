"""The schedulers alone, on a plain array whose flags the test sets."""

import ctypes

import numpy as np
import pytest

import npurt
from npurt import afd

SESSIONS, MICRO_BATCHES, SLOTS = 4, 2, 6
SHAPE = (SESSIONS, MICRO_BATCHES, 3, 2, 8, 512, 512)


class Side:
    def __init__(self, device, mode, shortfall=0):
        window = device.zeros(afd.window_size(mode, *SHAPE) - shortfall, "int8")
        self.holder = afd.create_schedule_context_holder(mode, *SHAPE, window, None, window)
        self.context = self.holder.get_schedule_context_tensor()
        shape = (MICRO_BATCHES, SLOTS) if mode else (SESSIONS, MICRO_BATCHES, 2 + SLOTS)
        self.info = np.from_dlpack(window.view("int32")[: np.prod(shape)].reshape(shape))
        if not self.info.flags.writeable:
            pytest.skip("this NumPy imports DLPack read-only")

    def send(self, *pairs):
        for session, micro_batch in pairs:
            self.info[session, micro_batch, 1:] = [7 + session, *[session] * SLOTS]
            self.info[session, micro_batch, 0] = 1

    def fields(self):
        self.context.device.synchronize()
        return self.holder.get_schedule_context_fields()

    def taken(self):
        """Return the layer, session, micro-batch and first expert of each row of the workspace."""
        ffn = self.fields().ffn
        columns = [
            np.frombuffer(ctypes.string_at(at, size), "int32")
            for at, size in zip(ffn[5:13:2], ffn[6:13:2], strict=True)
        ]
        return list(zip(*columns[:3], columns[3][::SLOTS], strict=True))[: ffn.out_num]


def is_waiting(stream):
    with pytest.raises(npurt.WaitTimeoutError):
        stream.synchronize(0.05)
    return True


def test_lock_step_waits_for_every_session_and_rotates(device, stream):
    side = Side(device, 0)
    side.send((0, 0), (1, 0), (2, 0), *[(session, 1) for session in range(4)])
    assert afd.ffn_worker_scheduler_(side.context, sync_group_size=4, stream=stream) is side.context
    assert is_waiting(stream)
    side.send((3, 0))
    assert side.taken() == [(7 + session, session, 0, session) for session in range(4)]
    assert side.fields().ffn.polling_index == 1
    assert side.info[2, 0].tolist() == [0, 9, *[0x7F7F7F7F] * SLOTS] and side.info[:, 1, 0].all()
    afd.ffn_worker_scheduler_(side.context, sync_group_size=4)
    assert {row[2] for row in side.taken()} == {1} and side.fields().ffn.polling_index == 0


def test_each_ready_group_gives_its_lowest_micro_batch(device):
    side = Side(device, 0)
    side.send((0, 0), (0, 1), (1, 1), (2, 0), (3, 0), (2, 1), (3, 1))
    afd.ffn_worker_scheduler_(side.context, sync_group_size=2)
    assert [row[1:3] for row in side.taken()] == [(0, 1), (1, 1), (2, 0), (3, 0)]
    afd.ffn_worker_scheduler_(side.context)
    assert [row[1:3] for row in side.taken()] == [(0, 0), (2, 1), (3, 1)]
    assert side.fields().ffn.polling_index == 0


def test_the_attention_scheduler_takes_only_flags_of_1(device, stream):
    side = Side(device, 1)
    side.info[0] = [1, 1, 1, 1, 1, 2]
    afd.attention_worker_scheduler_(side.context, stream=stream)
    assert is_waiting(stream)
    side.info[0, -1] = 1
    assert side.fields().attention.micro_batch_id == 0 and not side.info.any()


def test_a_copy_rotates_and_its_original_does_not(device):
    side = Side(device, 1)
    side.info[...] = 1
    copy = afd.attention_worker_scheduler(side.context)
    assert copy.view("int32").numpy()[72] == 0 and side.fields().attention.micro_batch_id == 1
    assert side.info.any(axis=1).tolist() == [False, True]
    own_copy = device.empty_like(copy).copy_from(copy)
    device.synchronize()
    assert afd.attention_worker_scheduler_(own_copy).view("int32").numpy()[72] == 1


@pytest.mark.parametrize(
    ("mode", "schedule"),
    [
        (0, afd.ffn_worker_scheduler_),
        (0, afd.ffn_worker_scheduler),
        (1, afd.attention_worker_scheduler_),
        (1, afd.attention_worker_scheduler),
    ],
)
def test_a_stop_ends_the_wait_and_takes_nothing_after_it(device, stream, mode, schedule):
    side = Side(device, mode)
    schedule(side.context, stream=stream)
    assert is_waiting(stream)
    side.holder.stop_schedule()
    before = side.fields()
    side.info[...] = 1
    schedule(side.context, stream=stream)
    assert side.fields() == before and before.ffn.out_num == 0 and side.info.all()


@pytest.mark.npurt(timeout="50ms")
def test_a_wait_times_out(device):
    with pytest.raises(
        npurt.CommTimeoutError, match=r"(?s)ffn_worker_scheduler_ at.*from any of session 0.*plain array"
    ):
        afd.ffn_worker_scheduler_(Side(device, 0).context).numpy()


@pytest.mark.parametrize(
    ("mistake", "text"),
    [
        (lambda side: afd.ffn_worker_scheduler_(side.context, sync_group_size=3), "must divide"),
        (lambda side: afd.ffn_worker_scheduler_(side.context, sync_group_size=0), "from 1 to 4"),
        (lambda side: afd.ffn_worker_scheduler(side.context, execute_mode=1), "execute_mode"),
        (lambda side: afd.attention_worker_scheduler_(side.context), "schedule_mode=1"),
        (lambda side: afd.ffn_worker_scheduler_(side.context[:512]), "not a context"),
        (lambda side: afd.ffn_worker_scheduler_(side.context.device.zeros(1024, "int8")), "initialised"),
        (lambda side: afd.ffn_worker_batching(side.holder, 8, 256), "window_size"),
    ],
)
def test_mistakes_are_refused_at_the_call(device, mistake, text):
    with pytest.raises(ValueError, match=text):
        mistake(Side(device, 0, shortfall=4))
