import dataclasses
import re
from pathlib import Path

import click
import pytest

from ebbtide.settings import Settings
from ebbtide_adapters.cli import options, parameters


def parse(*words):
    """The settings and the arguments that a command receives."""
    received = []

    @click.command(cls=parameters.Command)
    @click.argument("arguments", nargs=-1)
    @options.all_settings
    def probe(arguments, settings):
        received.extend((settings, arguments))

    probe.main(words, standalone_mode=False)
    return received


def test_no_flag_gives_the_defaults():
    assert parse()[0] == Settings()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--multi-node-timeout 1h30m", {"multi_node_timeout": 5400}),
        ("--validation-period=200ms", {"validation_period": 0.2}),
        ("--min-saving 7%", {"min_saving": 0.07}),
        ("--min-saving 0.5", {"min_saving": 0.5}),
        ("--max-displaced 100%", {"max_displaced": 1}),
        ("--budget-accounting shared", {"budget_accounting": "shared"}),
        ("--max-graceful-termination-sec 0", {"max_graceful_termination_sec": 0}),
        ("--drain-priority-config 1000:100,-5:60", {"drain_priority_config": ((-5, 60), (1000, 100))}),
        ("--scale-up", {"scale_up": True}),
        ("--scale-up --dry-run", {"scale_up": True, "dry_run": True}),
        ("--scale-up True", {"scale_up": True}),
        ("--daemonset-eviction-for-empty-nodes=false", {"daemonset_eviction_for_empty_nodes": False}),
        ("--daemonset-eviction-for-empty-nodes false", {"daemonset_eviction_for_empty_nodes": False}),
    ],
)
def test_flags_are_read_in_the_spellings_of_go_programs(line, expected):
    assert parse(*line.split()) == [Settings(**expected), ()]


def test_a_bare_switch_leaves_the_next_argument_alone():
    assert parse("--scale-up", "node/a") == [Settings(scale_up=True), ("node/a",)]


def test_the_environment_gives_settings_and_flags_override_it(monkeypatch):
    monkeypatch.setenv("EBBTIDE_MIN_NODE_AGE", "5m")
    monkeypatch.setenv("EBBTIDE_SCALE_UP", "true")
    monkeypatch.setenv("EBBTIDE_DRY_RUN", "true")
    assert parse("--dry-run=false")[0] == Settings(min_node_age=300, scale_up=True)


@pytest.mark.parametrize(
    "flags",
    [
        ["--multi-node-timeout=5"],
        ["--validation-period=-1s"],
        ["--min-saving=5"],
        ["--min-saving=1"],
        ["--min-saving=120%"],
        ["--move-cost=nan"],
        ["--scale-up=maybe"],
        ["--budget-accounting=both"],
        ["--max-graceful-termination-sec=-1"],
        ["--drain-priority-config="],
        ["--drain-priority-config=10"],
        ["--drain-priority-config=0:60,"],
        ["--drain-priority-config=0:1m"],
        ["--drain-priority-config=0:60,0:30"],
        ["--drain-priority-config=0:60", "--max-graceful-termination-sec=600"],
        ["--now=yesterday"],
    ],
)
def test_a_bad_setting_is_bad_input_and_is_named(ebbtide, flags):
    status, out, err = ebbtide("plan", "--demo", *flags)
    assert (status, out) == (2, "")
    assert all(flag.partition("=")[0] in err for flag in flags)


def test_the_manual_has_a_row_for_each_setting_with_its_default_and_meaning():
    manual = (Path(__file__).parents[2] / "docs/settings.md").read_text()
    expected = [
        f"| `{options.flag_of(field.name)}` | {f'`{default}`' if default else 'unset'} | {field.metadata['help']} |"
        for field in dataclasses.fields(Settings)
        for default in [options.default_of(field)]
    ]
    assert re.findall(r"^\| `--.*", manual, re.MULTILINE) == expected


def test_the_defaults_that_help_shows_can_be_typed():
    defaults = {options.flag_of(field.name): options.default_of(field) for field in dataclasses.fields(Settings)}
    assert parse(*(f"{flag}={default}" for flag, default in defaults.items() if default))[0] == Settings()
