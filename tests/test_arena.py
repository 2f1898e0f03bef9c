"""The allocator behind a running program."""

import os
import random

import pytest

from halfconv.devices.interface import DeviceError
from halfconv.programs.arena import Arena

SIZE = 64 << 20


@pytest.fixture
def arena():
    file = os.memfd_create("arena")
    os.ftruncate(file, SIZE)
    yield Arena(file)
    os.close(file)


def test_allocations_start_as_zeros_never_overlap_and_all_come_back(arena):
    chance = random.Random(1)
    held = {}
    for step in range(3000):
        if held and chance.random() < 0.35:
            address, (size, mark) = held.popitem() if step % 2 else _oldest(held)
            assert (arena.view(address, size) == mark).all()
            arena.free(address)
        else:
            size = (1 << 20) + 77 if step % 200 == 0 else chance.choice([1, 255, 257, 4097])
            address = arena.allocate(size, "x", for_host=chance.random() < 0.6)
            assert address % 256 == 0 and not arena.view(address, size).any()
            held[address] = size, step % 255 + 1
            arena.view(address, size)[:] = held[address][1]
    with pytest.raises(DeviceError):
        arena.allocate(SIZE, "everything")
    for address in held:
        arena.free(address)
    assert not arena.view(arena.allocate(SIZE, "everything")).any()


def _oldest(held):
    address = next(iter(held))
    return address, held.pop(address)


def test_freed_room_is_used_before_fresh_room(arena):
    previous = arena.allocate(4096, "x")
    for _ in range(100):
        address = arena.allocate(4096, "x")
        arena.free(previous)
        previous = address
    assert arena.placement(previous)[1] <= 4096
