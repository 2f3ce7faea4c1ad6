"""A simulation that is undone leaves no trace."""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from random import Random

import pytest

from ebbtide import Settings
from ebbtide.policy.stage import Stage
from tests.scheduling.parts import state_of
from tests.state.histories import layout_view, some_objects

seeded = pytest.mark.parametrize("seed", range(8))


def meddle(chance, layout, probes):
    """Every kind of change that a simulation makes, with questions in between that fill the caches."""
    for step in range(30):
        name, other = chance.choices(sorted(layout.table.row_of), k=2)
        row, target = layout.table.row_of[name], layout.table.row_of[other]
        match chance.randrange(7):
            case 0 | 1 if layout.pods[row]:
                layout.remove(moved := chance.choice(layout.pods[row]), row)
                layout.add(moved, target)
            case 2 if layout.pods[row]:
                layout.remove(chance.choice(layout.pods[row]), row)
            case 3 if len(layout.table.row_of) > 2:
                layout.drop_node(name)
            case 4:
                layout.put_node(replace(layout.table.node(row), name=chance.choice((other, f"planned-{step}"))))
            case 5:
                layout.set_leaving(row, not layout.leaving[row])
            case _ if (pod := chance.choice(probes)) not in layout.pods[row]:
                layout.add(pod, row)
        if step % 10 == 9:
            layout_view(layout, probes)


def scene(seed):
    chance = Random(seed)
    state = state_of(some_objects(chance))
    return chance, state, state.occupancy.actual, list(state.occupancy.pending.values())


@seeded
def test_nested_trials_each_undo_their_own_changes(seed):
    chance, _, layout, probes = scene(seed)
    before = layout_view(layout, probes)
    with layout.trial():
        meddle(chance, layout, probes)
        between = layout_view(layout, probes)
        with layout.trial():
            meddle(chance, layout, probes)
            assert before != between != layout_view(layout, probes)
        assert layout_view(layout, probes) == between
    assert layout_view(layout, probes) == before


@seeded
def test_a_trial_that_ends_in_an_error_is_undone(seed):
    chance, _, layout, probes = scene(seed)
    before = layout_view(layout, probes)
    with pytest.raises(TimeoutError), layout.trial():
        meddle(chance, layout, probes)
        raise TimeoutError
    assert layout_view(layout, probes) == before


@seeded
def test_changes_to_a_fork_do_not_reach_its_origin(seed):
    chance, _, layout, probes = scene(seed)
    before = layout_view(layout, probes)
    meddle(chance, layout.fork(), probes)
    assert layout_view(layout, probes) == before


@seeded
def test_a_rehearsal_abandoned_at_any_step_is_undone(seed):
    _, state, _, probes = scene(seed)
    stage = Stage(state, Settings())
    nodes = sorted(state.nodes, key=lambda name: len(stage.moves_from([name])))[-2:]
    moves = stage.moves_from(nodes)[::-1]  # the easiest first, as the first that fails ends it
    before = layout_view(stage.layout, probes)

    def rehearsal():
        return stage.try_out(nodes, moves)

    length = sum(1 for _ in rehearsal())
    assert length > 1
    for steps in range(2, length + 1):
        with closing(rehearsal()) as work:
            assert len(list(islice(work, steps))) == steps
            assert stage.layout.leaving.any()
        assert layout_view(stage.layout, probes) == before
