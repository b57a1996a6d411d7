import { canAsk } from "./report.js";
import { go, store, update } from "./store.js";
import { passTitle } from "./text.js";

export const ATTACKS = ["FGSM", "PGD", "StrongAttack"];
const VIEW_OF_KIND = { SliceMetrics: "Slices", PairedErrors: "Paired errors", Interventions: "Conditions" };
const SELECTIONS = { slice: null, filter: null, confusion: null, sheet: null, cell: null, againstPass: null };

export const runNamed = (name) => store.runs.find((run) => run.name === name);
export const passesOf = (run, stage) => run.passes.filter((one) => one.stage === stage);
export const ofKind = (at, ...kinds) => at.summary.callbacks.filter(({ kind }) => kinds.includes(kind));
export const explainers = (at) => at.summary.callbacks.filter(({ explains }) => explains);
export const chosenOf = (callbacks, name) => callbacks.find((one) => one.name === name) ?? callbacks[0];

// `gone` says that the address names a pass that is not stored.
export function locate(run) {
  const { view, following } = store;
  const stage = passesOf(run, view.stage).length ? view.stage : run.stage;
  const passes = passesOf(run, stage);
  const asked = passes.find(({ number }) => number === Number(view.pass));
  const pass = (!following && asked) || passes.at(-1);
  return { run, stage, passes, pass, gone: Boolean(view.pass && !asked && !following) };
}

// The pass of another run that belongs beside the chosen one: of the same stage, and the nearest in epoch.
export function counterpart(at, run) {
  const passes = passesOf(run, at.stage).length ? passesOf(run, at.stage) : run.passes;
  if (at.pass === at.passes.at(-1)) return passes.at(-1);
  const distance = (one) => Math.abs(one.epoch - at.pass.epoch);
  return passes.reduce((best, one) => (distance(one) <= distance(best) ? one : best));
}

// Says so where a callback's evidence is from another pass than the chosen one.
export const fromPass = (at, callback) =>
  callback.number === at.pass.number
    ? ""
    : `From epoch ${callback.epoch}, the nearest in which ${callback.name} ran. `;

// Goes to where a new pass must not take the view away.
export function stay(change) {
  store.following = false;
  go(change);
}

export function openPass(at, number, epoch) {
  if (at.passes.some((one) => one.number === number)) stay({ pass: number });
  else update({ notice: `The report leaves out epoch ${epoch}.` });
}

// A run that stood beside the last one changes places with it.
export function openRun(name, change) {
  const { view } = store;
  const swapped = (field) => (view[field] === name ? view.run : view[field]);
  Object.assign(store, { following: null, newRuns: store.newRuns.filter((one) => one !== name) });
  go({
    ...SELECTIONS,
    run: name,
    pass: null,
    against: swapped("against"),
    beside: swapped("beside"),
    ...change,
  });
}

export function openStage(stage) {
  store.following = null;
  go({ ...SELECTIONS, stage, pass: null });
}

// `place` has a callback's name and kind, its pass, and perhaps a slice, a confusion or a sheet.
export function openEvidence({ stage, number, callback, kind, slice, confusion, sheet, explains }) {
  const ofAttack = ATTACKS.includes(kind) && (slice ? "Tables" : "Conditions");
  const usual =
    VIEW_OF_KIND[kind] ?? (ofAttack || (explains ? "Explanations" : kind ? "Tables" : "Overview"));
  const view = confusion ? "Confusions" : usual;
  const within = {
    Slices: { slicer: callback, slice },
    Confusions: { confusion },
    Explanations: { method: callback },
    Tables: { tables: callback, sheet },
  };
  stay({ ...SELECTIONS, view, stage, pass: number, ...within[view] });
}

// Returns what opens a sample's page, or null where there is none. A report has those of its last pass.
export function sampleOpener(at, id, number = at.pass.number, stage = at.stage) {
  const last = passesOf(at.run, stage).at(-1)?.number;
  const pass = [stage === at.stage ? number : last, last].find(
    (one) => one && canAsk(["sample", at.run.name, one, id]),
  );
  const origin = store.view.origin ?? `${at.pass.number} ${at.stage}`;
  return pass ? () => stay({ stage, pass, sample: id, origin, page: store.view.page }) : null;
}

// Goes back to the list from which a sample was opened, which may be of another stage.
export function closeSample() {
  const [, pass, stage] = store.view.origin?.match(/^(\d+) (.*)$/) ?? [];
  go({ page: store.view.page, ...(pass && { pass, stage }) });
}

// Names a pass of the chosen stage. A report's curves have some that it lacks.
export function titleOf(at, number, epoch) {
  const pass = at.passes.find((one) => one.number === number);
  return pass ? passTitle(at.passes, pass) : `epoch ${epoch}`;
}
