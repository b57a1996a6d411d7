"""What a run has found, and what it has not looked at."""

from dataclasses import dataclass

from lightning_xai.records.report import ALARM
from lightning_xai.records.results.tasks import RESULTS
from lightning_xai.records.run import TRAINING, StoredPass


@dataclass(frozen=True)
class Summary:
    """Sentences about the last weights of some passes.

    Attributes:
        headline: The Recorder's.
        alarms: What stands out, each with where to look.
        missing: For each callback that has no result on these weights, why.
    """

    headline: str
    alarms: list[str]
    missing: list[str]


def summarise(passes: list[StoredPass], missing: dict[str, str]) -> Summary:
    """Return the findings of one stage's passes of the same weights. `missing` is as in an `Observation`."""
    stage, latest = passes[-1].stage, {name: stored for stored in passes for name in stored.callbacks}
    headline, alarms, unknown = "", [], []
    for name, stored in sorted(latest.items(), key=lambda item: item[1].callbacks[item[0]] != "Recorder"):
        for key, sentence in stored.findings.items():
            if key.startswith(f"{name}/{stage}/{ALARM}"):
                alarms.append(f"{sentence} See {name}/{stage}, epoch {stored.epoch}.")
            elif key.endswith("/blind_spot") and stage == TRAINING:
                unknown.append(sentence)
            elif (
                key == f"{name}/{stage}/{RESULTS[stored.task].metrics[0].name}"
                and stored.callbacks[name] == "Recorder"
            ) or key == f"{name}/{TRAINING}/summary":
                headline = sentence
                if stored.verification and not stored.verification.is_contradicted:
                    headline += f" It is {stored.verification.clause}."
    return Summary(
        headline,
        alarms,
        [why for key, why in missing.items() if key.partition("/")[2] in ("*" * (stage != TRAINING), stage)]
        + unknown,
    )
