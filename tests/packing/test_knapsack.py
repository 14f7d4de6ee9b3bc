import json
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlmprep import knapsack
from vlmprep.packing import plan_bins
from vlmprep.packing.balancing import balance
from vlmprep.packing.filling import fill_exactly, fill_greedily, pace_images, stranded
from vlmprep.packing.histogram import assign, classify
from vlmprep.packing.mixing import mix_patterns
from vlmprep.packing.planner import _lower_bound


def check(bins, lengths, capacity, images=None, max_images=None):
    assert sorted(item for items in bins for item in items) == list(range(len(lengths)))
    assert all(items and sum(lengths[item] for item in items) <= capacity for items in bins)
    if images is not None:
        assert all(sum(images[item] for item in items) <= max_images for items in bins)


def first_fit_decreasing(lengths, capacity, images, max_images):
    bins = []
    for length, count in sorted(zip(lengths, images, strict=True), reverse=True):
        load = next((load for load in bins if load[0] + length <= capacity and load[1] + count <= max_images), None)
        if load is None:
            bins.append(load := [0, 0])
        load[0] += length
        load[1] += count
    return len(bins)


def optimum(lengths, capacity, images, max_images):
    def fewest(items, bins):
        if not items:
            return len(bins)
        (length, count), rest = items[0], items[1:]
        choices = [[*bins, (length, count)]]
        for place, (tokens, pictures) in enumerate(bins):
            if tokens + length <= capacity and pictures + count <= max_images:
                choices.append([*bins[:place], (tokens + length, pictures + count), *bins[place + 1 :]])
        return min(fewest(rest, choice) for choice in choices)

    return fewest(list(zip(lengths, images, strict=True)), [])


@st.composite
def problems(draw, most_items):
    capacity = draw(st.sampled_from([1, 10, 37, 100, 4096, 5003, 1_000_000]))
    longest = capacity // draw(st.sampled_from([1, 2, 3, 9]))
    shortest = longest * draw(st.sampled_from([0, 1, 2])) // 3
    max_images = draw(st.sampled_from([0, 0, 1, 3, 8, 40]))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    count = draw(st.integers(1, most_items))
    lengths = random.integers(shortest, longest, count, endpoint=True)
    images = random.integers(0, draw(st.integers(0, max_images)), count, endpoint=True)
    return lengths.tolist(), capacity, images.tolist(), max_images


@settings(max_examples=200)
@given(problems(300))
def test_bins_are_valid_and_never_more_than_the_plain_greedy_makes(problem):
    lengths, capacity, images, max_images = problem
    bins = knapsack(lengths, capacity, images=images, max_images=max_images)
    check(bins, *problem)
    assert len(bins) <= first_fit_decreasing(*problem)


def refill(histogram):
    return fill_exactly(histogram, stranded(histogram, fill_greedily(histogram)))


@pytest.mark.parametrize("method", [fill_greedily, fill_exactly, refill, pace_images, balance, mix_patterns])
@settings(max_examples=120)
@given(problems(300))
def test_each_method_gives_valid_bins_even_where_it_would_lose(method, problem):
    lengths, capacity, images, max_images = problem
    histogram, kinds = classify(np.array(lengths), capacity, np.array(images), max_images)
    order, offsets = assign(method(histogram), kinds, histogram.counts)
    check([order[start:stop].tolist() for start, stop in pairwise(offsets)], *problem)


@settings(max_examples=300)
@given(problems(8))
def test_tiny_inputs_lie_between_the_bound_and_one_over_the_optimum(problem):
    lengths, capacity, images, max_images = problem
    histogram, _ = classify(np.array(lengths), capacity, np.array(images), max_images)
    best = optimum(*problem)
    assert _lower_bound(histogram) <= best
    assert best <= len(knapsack(lengths, capacity, images=images, max_images=max_images)) <= best + 1


def test_it_finds_the_optimum_where_the_greedy_does_not():
    lengths = [5, 4, 4, 3, 2, 2]
    assert first_fit_decreasing(lengths, 10, [0] * 6, 0) == 3
    assert len(knapsack(lengths, 10)) == 2


def percent_over(lengths, capacity, images=None, max_images=None):
    order, offsets = plan_bins(lengths, capacity, images, max_images)
    assert np.array_equal(np.sort(order), np.arange(len(lengths)))
    assert np.diff(offsets).min() > 0 and offsets[0] == 0 and offsets[-1] == len(lengths)
    bound = 0
    for amounts, limit in [(lengths, capacity), (images, max_images)]:
        if limit:
            assert np.add.reduceat(amounts[order], offsets[:-1], dtype=np.int64).max() <= limit
            bound = max(bound, -(-amounts.sum() // limit))
    return 100 * ((len(offsets) - 1) / bound - 1)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize("capacity", [1024, 2048, 8192])
def test_a_million_real_text_lengths_all_but_reach_the_bound(real_data, random, capacity):
    rows = json.loads((real_data / "llamafactory" / "alpaca_en_demo.json").read_text())
    words = [30 + len(f"{row['instruction']} {row['input']} {row['output']}".split()) for row in rows]
    assert percent_over(random.choice(words, 1_000_000), capacity) <= 0.02


@pytest.mark.slow
@pytest.mark.parametrize(("capacity", "items"), [(2048, 1_000_000), (4096, 1_000_000), (1_000_000, 30_000)])
def test_lengths_from_25_to_45_percent_come_close_to_their_limit(random, capacity, items):
    assert percent_over(random.integers(capacity // 4, capacity * 45 // 100, items, endpoint=True), capacity) <= 3.3


@pytest.mark.parametrize("capacity", [10, 4096, 1_000_000])
def test_log_normal_lengths_reach_the_bound_at_any_capacity(random, capacity):
    lengths = random.lognormal(np.log(capacity / 12), 1, 50_000).clip(1, capacity).astype(int)
    assert percent_over(lengths, capacity) <= 0.03


def test_clusters_of_image_lengths_are_mixed(random):
    image_tokens = random.choice([340, 600, 870, 1140], 300_000, p=[0.05, 0.15, 0.5, 0.3])
    assert percent_over(image_tokens + random.integers(10, 120, 300_000), 4096) <= 1


@pytest.mark.slow
@pytest.mark.parametrize(("counts", "max_images"), [([1], 16), ([0, 0, 1, 1, 2, 4], 20), (range(100), 120)])
def test_tokens_and_images_are_both_used_up(random, counts, max_images):
    images = random.choice(counts, 20_000)
    lengths = random.lognormal(5, 0.7, 20_000).clip(0, 2000).astype(int) + 16 * images
    assert percent_over(lengths, 3400 + 4 * max(counts), images, max_images) <= 0.5


def test_limits_hold_when_image_counts_are_too_varied_to_index(random, monkeypatch):
    monkeypatch.setattr("vlmprep.packing.filling._MOST_FLAGS", 3000)
    lengths, images = random.integers(0, 300, 1000).tolist(), random.integers(1, 50, 1000).tolist()
    check(knapsack(lengths, 600, images=images, max_images=100), lengths, 600, images, 100)


@pytest.mark.slow
def test_planning_takes_few_bytes_an_item(random):
    lengths = random.integers(30, 600, 6_000_000, dtype=np.int32)
    tracemalloc.start()
    plan_bins(lengths, 4096)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * len(lengths)


def test_the_result_is_plain_lists_of_ints():
    assert json.dumps(knapsack(np.array([5, 3, 7]), capacity=10)) == "[[2, 1], [0]]"


@pytest.mark.parametrize("convert", [tuple, np.array, np.uint8, np.uint64, np.float32])
def test_the_same_lengths_give_the_same_bins_in_any_container(random, convert):
    lengths = random.integers(120, 250, 500).tolist()
    given_lengths = convert(lengths)
    assert knapsack(given_lengths, 555) == knapsack(lengths, 555)
    assert list(given_lengths) == lengths


def test_equal_items_are_used_in_the_order_given():
    assert knapsack([5] * 5, 10) == [[0, 1], [2, 3], [4]]


def test_nothing_and_empty_items_and_boundless_limits_work():
    assert knapsack([], 10) == knapsack([], 10, images=[], max_images=1) == []
    assert knapsack([0, 0, 0], 1) == [[0, 1, 2]]
    assert knapsack([0, 0, 0], 1, images=[1, 1, 1], max_images=2) == [[0, 1], [2]]
    assert knapsack([2, 1], 10**30, images=[1, 1], max_images=10**30) == [[0, 1]]
    assert knapsack([2, 1], 3, images=[9, 9]) == [[0, 1]]


@pytest.mark.parametrize(
    ("lengths", "capacity", "options", "message"),
    [
        ([3, 11], 10, {}, r"item 1 fits no bin: lengths\[1\] is 11 and capacity is 10"),
        ([3, 1], 10, {"images": [5, 0], "max_images": 4}, r"item 0 fits no bin: images\[0\] is 5 and max_images is 4"),
        ([3, -1], 10, {}, "item 1 .* negative"),
        ([3, 1.5], 10, {}, "item 1 .* not a whole number"),
        ([float("nan")], 10, {}, "item 0 .* not a whole number"),
        ([[1, 2]], 10, {}, "flat list or array of integers"),
        (["1"], 10, {}, "flat list or array of integers"),
        ([1], 0, {}, "capacity must be an integer of at least 1"),
        ([1], 2.5, {}, "capacity must be an integer"),
        ([1], 10, {"max_images": 1}, "max_images needs images"),
        ([1], 10, {"images": [1, 1], "max_images": 1}, "images has 2 entries and lengths has 1"),
        ([2**62] * 3, 2**62, {}, "too large"),
    ],
)
def test_bad_input_is_named(lengths, capacity, options, message):
    with pytest.raises(ValueError, match=message):
        knapsack(lengths, capacity, **options)
