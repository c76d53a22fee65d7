from tests.bench.soak import soak


def test_a_short_soak_gives_every_answer_as_it_is_alone(tiny_model):
    report = soak(tiny_model, requests=400, minutes=10, seed=1)
    assert set(report.outcomes) == {"equal", "disconnected", "refused"}
    assert report.preemptions > 0
    assert report.blocks_held == 0
