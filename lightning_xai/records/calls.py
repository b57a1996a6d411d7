"""The record of each call of a Trainer, under `<log_dir>/xai/calls/`: the facts that gates are judged on."""

import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from lightning_xai.records.files import FORMAT_VERSION, DamagedFile, numbers_in, read_json, write_json
from lightning_xai.records.run import Run, StoredPass, find_folder, load_pass, pass_location, read_run

StageKind = Literal["val", "test"]
UNFINISHED = "Pass --unfinished to judge its last validation all the same."


@dataclass(frozen=True)
class Observation:
    """What is known of one set of weights, from a validation or a test.

    Attributes:
        weights: Their fingerprint.
        passes: The numbers of the stored passes, which have our scalars.
        scalars: The user's own that are about these weights, with the value on each rank.
        missing: Why there is no value, by a scalar of the user's, a `<callback>/<stage>` or `<callback>/*`.
        trained: Whether it is from `fit`, so that `epoch` counts the training of these weights.
        unseen: Why no validation of the Trainer has seen them, if none has.
    """

    kind: StageKind
    epoch: int
    step: int
    weights: str
    passes: list[int] = field(default_factory=list)
    scalars: dict[str, list[float]] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    trained: bool = False
    unseen: str = ""


@dataclass
class Call:
    """One `fit`, `validate` or `test`.

    Attributes:
        number: Its place among the folder's calls.
        run: Names the training whose weights it is about.
        status: `running` also where the process has been killed.
        trained: Whether it has changed the weights.
        last: What it knows of the weights that it has ended with, or has last validated.
        best: What it knows of those in the best checkpoint.
        weights: The fingerprints of all that it has validated or saved.
        stopped_by: The scalars whose gates have ended its training.
        gates: The classes of its gates.
        latest: The number of the folder's latest call when this was last written.
    """

    number: int
    run: str
    function: str
    status: Literal["running", "finished", "failed"] = "running"
    trained: bool = False
    last: Observation | None = None
    best: Observation | None = None
    weights: list[str] = field(default_factory=list)
    stopped_by: list[str] = field(default_factory=list)
    gates: list[str] = field(default_factory=list)
    latest: int = 0


def _url(folder: str, number: int) -> str:
    return f"{folder}/calls/{number:06d}/call.json"


def write_call(folder: str, call: Call) -> None:
    """Write a call's record as it stands."""
    call.latest = max(numbers_in(f"{folder}/calls"), default=call.number)
    content = asdict(call)
    for observation in filter(None, (content["last"], content["best"])):  # as text, since JSON has no NaN
        observation["scalars"] = {name: list(map(repr, own)) for name, own in observation["scalars"].items()}
    write_json(_url(folder, call.number), content)


def read_call(folder: str, number: int) -> Call:
    """Return a call's record."""

    def observation(content: dict[str, Any] | None) -> Observation | None:
        if content is None:
            return None
        scalars = {name: list(map(float, own)) for name, own in content["scalars"].items()}
        return replace(Observation(**content), scalars=scalars)

    if (content := read_json(_url(folder, number))) is None:
        return Call(number, "", "call")  # it has not come so far as to write
    try:
        del content["format_version"]
        return replace(Call(**content), last=observation(content["last"]), best=observation(content["best"]))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile(_url(folder, number), repr(error)) from error


def earlier_calls(folder: str, number: int) -> Iterator[Call]:
    """Yield the calls before one, the latest first. A damaged one might be of any run, and ends the list."""
    for earlier in reversed([one for one in numbers_in(f"{folder}/calls") if one < number]):
        try:
            yield read_call(folder, earlier)
        except DamagedFile:
            return


def run_of_weights(folder: str, weights: str, before: int = sys.maxsize) -> str | None:
    """Return the run that has last trained or validated these weights, in the calls before one."""
    return next((call.run for call in earlier_calls(folder, before) if weights in call.weights), None)


@dataclass(frozen=True)
class Facts:
    """All that gates are judged on.

    Attributes:
        observations: Of the final weights, by kind, the latest first.
        best: Of the best checkpoint's.
        stopped_by: The scalars whose gates have ended the training.
        doubt: Why no gate can pass, if none can.
        trained: Whether the run has a `fit` in this folder.
        version: That of the run's format.
    """

    folder: str
    observations: dict[str, Observation]
    best: Observation | None = None
    stopped_by: list[str] = field(default_factory=list)
    doubt: str = ""
    version: int = FORMAT_VERSION
    trained: bool = True
    _passes: dict[int, StoredPass | None] = field(default_factory=dict, repr=False)

    def passes(self, observation: Observation) -> list[StoredPass]:
        """Return an observation's passes.

        Raises:
            DamagedFile: If one is gone or damaged.
        """
        found = []
        for number in observation.passes:
            location = pass_location(self.folder, number)
            if (stored := self._passes.get(number) or load_pass(location)) is None:
                raise DamagedFile(f"{location}/pass.json", "it is gone")
            found.append(stored)
            self._passes[number] = stored
        return found


def facts_of(folder: str, call: Call, unfinished: bool = False) -> Facts:
    """Return the facts of a call, with those of its run's earlier calls since that last trained."""
    facts = Facts(folder, {}, trained=False)
    for one in (call, *(() if call.trained else earlier_calls(folder, call.number))):
        if one.run != call.run:
            continue
        if one.status == "finished" or unfinished:
            known = {} if one.last is None else {one.last.kind: one.last}
            facts = replace(
                facts,
                observations=facts.observations
                | {kind: own for kind, own in known.items() if kind not in facts.observations},
                best=facts.best or one.best,
                stopped_by=[*facts.stopped_by, *one.stopped_by],
            )
        if one.trained:
            return replace(facts, trained=True)
    return facts


def shares_folder(folder: str, call: Call) -> bool:
    """Tell whether another run has written to a call's folder while it ran, or after."""
    later = (read_call(folder, number) for number in numbers_in(f"{folder}/calls") if number > call.number)
    others = (*later, *(one for one in earlier_calls(folder, call.number) if one.latest >= call.number))
    return any(one.run != call.run for one in others)


def load_facts(source: Run | str | os.PathLike[str], unfinished: bool = False, beginning: str = "") -> Facts:
    """Return the facts of a log directory's latest call, but for one that is `beginning` in that folder."""
    folder = source.folder if isinstance(source, Run) else find_folder(source)
    # A call takes `verdict.json` away before all else, which works even on a full disk.
    verdict, numbers = read_json(f"{folder}/verdict.json") or {}, numbers_in(f"{folder}/calls")
    if folder == beginning:
        verdict = {"call": (numbers := numbers[:-1]) and numbers[-1]}
    if not numbers:
        doubt = "the run is of format 1, and nothing says that it has ended. " + UNFINISHED
        return replace(_of_version_1(folder), doubt="" if unfinished or verdict.get("finished") else doubt)
    call = read_call(folder, numbers[-1])
    facts = facts_of(folder, call, unfinished)
    if folder != beginning and shares_folder(folder, call):
        return replace(facts, doubt="two jobs have used this log directory at once. Give each its own.")
    if not unfinished and (call.status != "finished" or verdict.get("call") != call.number):
        state = "has failed" if call.status == "failed" else "has not ended, or was killed"
        return replace(facts, doubt=f"the run's last {call.function} {state}. {UNFINISHED}")
    return facts


def _of_version_1(folder: str) -> Facts:
    """Take the passes of the last call of each kind, and a test only if no validation has followed it."""
    run, observations = read_run(folder), dict[str, Observation]()
    if run.damaged:
        raise ValueError(run.damaged[-1])
    for stored in reversed(run.passes):
        kind: StageKind = "test" if stored.stage.startswith("test") else "val"
        if kind not in observations and "val" not in observations:
            call = stored.series.partition("-")[0]
            own = {
                one.stage: one
                for one in run.passes
                if one.series.startswith(call) and one.epoch == stored.epoch
            }
            users = {
                name: [value]
                for name, value in stored.scalars.items()
                if name.partition("/")[0] not in stored.callbacks
            }
            numbers = [one.number for one in own.values()]
            observations[kind] = Observation(
                kind, stored.epoch, stored.step, "", numbers, users, trained=True
            )
    return Facts(folder, observations, version=1)
