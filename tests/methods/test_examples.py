"""The examples of the methods run, and show what they say."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(name):
    return subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True, check=True).stdout


def test_the_deadline_example_shows_a_partial_result_a_cut_off_and_other_methods_at_work():
    output = output_of("consolidation_deadline.py")
    assert re.findall(r"(finished|timed out) after", output) == ["finished", "timed out"] * 2
    whole, partial, single, cut_off = map(int, re.findall(r"nodes to remove: (\d+)", output))
    assert 0 < partial < whole
    assert (single, cut_off) == (1, 0)
    assert "last batch" in output
    assert re.findall(r"(\S+) took", output) == ["drift", "emptiness"]


def test_the_drift_example_shows_the_empty_node_first_and_then_the_longest_drifted():
    output = output_of("drift_without_consolidation.py")
    assert re.findall(r"drift took (\S+)", output) == ["empty-drifted-1h", "busy-drifted-9h", "busy-drifted-2h"]
    assert "with 2 evictions" in output
