from random import Random

import pytest

from ebbtide.scheduling.fit import Fit
from tests.scheduling.parts import state_of
from tests.state.histories import events_towards, layout_view, play, some_objects, state_view

seeded = pytest.mark.parametrize("seed", range(10))


@seeded
def test_any_order_of_events_gives_the_state_of_a_fresh_list(seed):
    chance, state = Random(seed), state_of()
    final = some_objects(chance)
    events = events_towards(chance, final, some_objects(chance), some_objects(chance))
    for start in range(0, len(events), 100):
        play(state, events[start : start + 100])
        for pod in state.occupancy.pending.values():  # fills the caches that later events must keep right
            Fit(state.occupancy.actual, pod).rows()
    assert state_view(state) == state_view(state_of(final))


@seeded
def test_deleting_everything_gives_an_empty_state(seed):
    chance, state = Random(seed), state_of()
    play(state, events_towards(chance, [], some_objects(chance)))
    assert state_view(state) == state_view(state_of())
    assert not state.occupancy.actual.index.selected(())


@seeded
def test_a_fork_is_unaffected_by_later_events(seed):
    chance = Random(seed)
    first, final = some_objects(chance), some_objects(chance)
    state, untouched = state_of(first), state_of(first).occupancy
    fork, probes = state.occupancy.actual.fork(), list(state.occupancy.pending.values())
    if seed % 2:  # with caches filled before the events, and without
        layout_view(fork, probes)
    play(state, events_towards(chance, final, first))
    assert state_view(state) == state_view(state_of(final))
    assert layout_view(fork, probes) == layout_view(untouched.actual, untouched.pending.values())
