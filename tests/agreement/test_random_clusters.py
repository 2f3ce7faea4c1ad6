"""The differential test. AGREEMENT_PAIRS and AGREEMENT_SEED choose how many pod-node pairs, and the first cluster."""

import itertools
import os
import time
from collections import Counter, defaultdict

import pytest

from tests.agreement.clusters import random_cluster
from tests.agreement.comparison import disagreements, survey_of
from tests.agreement.oracle import ask_scheduler

pytestmark = pytest.mark.real


def test_random_pods_fit_the_nodes_that_the_real_scheduler_says(plane):
    wanted, first = int(os.environ.get("AGREEMENT_PAIRS", 800)), int(os.environ.get("AGREEMENT_SEED", 0))
    began, found, outcomes, by_feature = time.monotonic(), [], Counter(), defaultdict(Counter)
    for seed in itertools.count(first):
        cluster = random_cluster(seed)
        stored, answers = ask_scheduler(plane, cluster.objects)
        assert answers.keys() == cluster.features.keys()
        # A snapshot written by hand lacks the API server's defaults, and must get the same verdicts.
        surveys = {"as stored": survey_of(stored), "as written": survey_of(cluster.objects)}
        for key, answer in answers.items():
            for form, survey in surveys.items():
                verdict = survey.explain_pod(key)
                found += (f"seed {seed}, {form}: {line}" for line in disagreements(verdict, answer))
            outcomes.update(["fits"] * len(verdict.fits) + [why.filter for why in verdict.rejected.values()])
            for feature in cluster.features[key]:
                by_feature[feature].update(fits=len(verdict.fits), refused=len(verdict.rejected))
        if outcomes.total() >= wanted:
            break
    print(f"\n{outcomes.total()} pairs, seeds {first} to {seed}, {time.monotonic() - began:.0f} s")
    print(*(f"{name:20} {count:6}" for name, count in outcomes.most_common()), sep="\n")
    print(
        *(f"{name:20} {n['fits']:6} fit {n['refused']:6} refused" for name, n in sorted(by_feature.items())), sep="\n"
    )
    assert not found, "\n".join(found)
