import os

import pytest

from ebbtide_adapters.testing import flatten
from tests.agreement.comparison import disagreements, survey_of
from tests.agreement.oracle import ask_scheduler


@pytest.fixture
def refusals(request):
    """Gives, for the Pending pod `new` among some objects, the filter that refuses each node. The others fit.

    With AGREEMENT_CASES set, the real scheduler must say the same.
    """

    def judge(*objects):
        objects = flatten(objects)
        verdict = survey_of(objects).explain_pod("default/new")
        nodes = {manifest["metadata"]["name"] for manifest in objects if manifest["kind"] == "Node"}
        assert set(verdict.fits) == nodes - verdict.rejected.keys()
        if os.environ.get("AGREEMENT_CASES"):
            _, answers = ask_scheduler(request.getfixturevalue("plane"), objects)
            assert not list(disagreements(verdict, answers["default/new"]))
        return {name: rejection.filter for name, rejection in verdict.rejected.items()}

    return judge
