"""A quick subset of the steps that `benchmarks/steps.py` runs."""

from generated.outcomes import FAILURES, TASKS, check_generator, run

SEEDS = range(120)


def test_generated_modules_log_their_true_metric_without_us():
    for seed in SEEDS:
        check_generator(seed)


def test_generated_steps_are_read_rightly_or_refused_or_contradicted():
    outcomes = [run(seed) for seed in SEEDS]
    failures = [str(outcome) for outcome in outcomes if outcome.kind in FAILURES]
    assert not failures, "\n\n".join(failures)
    equal = [outcome for outcome in outcomes if outcome.kind == "equal"]
    assert len(equal) >= 0.85 * len(outcomes)
    assert {outcome.recipe["task"] for outcome in equal} == set(TASKS)
