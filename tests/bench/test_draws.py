import numpy as np

from gemmsmith.bench import draws, hunt
from gemmsmith.bench.cases import Case
from gemmsmith.bench.rounds import Measurement


def test_a_seed_fixes_the_products_and_they_cover_every_kind():
    drawn = [draws.draw(0, number) for number in range(400)]
    assert drawn[7] == draws.draw(0, 7) != draws.draw(1, 7)
    operands = [x for draw in drawn for x in (draw.a, draw.b)]
    assert {x.layout for x in operands} == set(draws.LAYOUTS)
    assert {len(x.shape) for x in operands} == {1, 2, 3, 4, 5}
    assert {x.case.dtype.name for x in drawn} == set(draws.TYPES)
    assert {1, 2, 3, 4} < {x.case.k for x in drawn}


def test_arrays_have_the_sizes_of_their_case():
    for draw in (draws.draw(1, number) for number in range(150)):
        if draw.case.traffic < 1 << 18:
            a, b = draw.arrays()
            case, flat = draw.case, draw.as_case(a, b)
            assert (a.shape, b.shape) == (draw.a.shape, draw.b.shape)
            assert np.matmul(a, b).size == case.batch * case.m * case.n
            assert flat.a.shape == (case.batch, case.m, case.k)


def test_the_goal_is_a_floor_for_all_and_a_level_for_long_products():
    def is_met(*timings):
        seconds = ({"gemmsmith": ours, "numpy": ours * ratio} for ours, ratio in timings)
        found = [Measurement(Case(m=1, n=1, k=1), seconds=x) for x in seconds]
        return hunt.summary(found).endswith("is met.")

    assert is_met((1e-6, 0.85), (1e-3, 0.96))
    assert not is_met((1e-6, 0.75), (1e-3, 2))
    assert not is_met((1e-3, 0.9), (1e-3, 2))
    assert is_met((1e-3, 0.9), *[(1e-3, 2)] * 100)
