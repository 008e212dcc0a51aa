import random
from types import SimpleNamespace

from npurt.memory._free_index import FreeIndex


def test_the_index_agrees_with_a_sorted_list_as_it_grows_over_many_chunks_and_empties():
    rng, index, blocks = random.Random(0), FreeIndex(), []
    for step in range(9000):
        if rng.random() < (0.8 if step < 4000 else 0.1) or not blocks:
            blocks.append(SimpleNamespace(size=512 * rng.randint(1, 300), address=512 * step))
            index.add(blocks[-1])
        else:
            index.remove(blocks.pop(rng.randrange(len(blocks))))
        if step % 20 == 0:
            size = 512 * rng.randint(0, 310)
            fitting = sorted((block for block in blocks if block.size >= size), key=lambda b: (b.size, b.address))
            assert list(index.at_least(size)) == fitting
            assert index.best_fit(size) is next(iter(fitting), None)
    assert index.best_fit(1 << 500) is None
