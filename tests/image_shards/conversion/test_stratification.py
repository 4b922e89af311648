from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from image_shards.conversion.stratification import split_stratified

FRACTIONS = st.sampled_from([[0.9, 0.1], [0.6, 0.4], [1 / 3] * 3, [0.2] * 5])


@given(st.data(), st.lists(st.frozensets(st.sampled_from("abc")), min_size=1), FRACTIONS)
def test_parts_are_disjoint_complete_and_keep_groups(data, labels, fractions):
    groups = data.draw(st.lists(st.lists(st.integers(0, len(labels) - 1), max_size=4)))
    parts = split_stratified(labels, groups, fractions, seed=0)
    assert sorted(index for part in parts for index in part) == list(range(len(labels)))
    part_by_index = {index: part_index for part_index, part in enumerate(parts) for index in part}
    assert all(len({part_by_index[index] for index in group}) <= 1 for group in groups)


@given(st.lists(st.integers(10, 200), min_size=1, max_size=6), FRACTIONS)
def test_class_counts_and_totals_match_fractions(sizes, fractions):
    labels = [(name,) for name, size in enumerate(sizes) for _ in range(size)]
    for part, fraction in zip(
        split_stratified(labels, [], fractions, seed=0), fractions, strict=True
    ):
        counts = Counter(labels[index][0] for index in part)
        assert abs(len(part) - fraction * len(labels)) <= 1
        assert all(abs(counts[name] - fraction * size) < 2 for name, size in enumerate(sizes))


def test_class_with_one_example_stays_in_train():
    train, validation = split_stratified([(name,) for name in range(50)], [], [0.9, 0.1], seed=0)
    assert (len(train), len(validation)) == (50, 0)


def test_seed_determines_parts():
    first, repeated, other = (
        split_stratified([("a",)] * 50, [], [0.8, 0.2], seed) for seed in (1, 1, 2)
    )
    assert first[1].tolist() == repeated[1].tolist()
    assert set(first[1]) != set(other[1])
