// The Overview: verdicts, findings and curves, each leading to its evidence.
import { History } from "./charts.js";
import { Robustness } from "./conditions.js";
import { ATTACKS, explainers, ofKind, openEvidence } from "./place.js";
import { html } from "./preact.js";
import { useView } from "./server.js";
import { Sheets } from "./sheets.js";
import { go, store } from "./store.js";
import { Answer, Badge, Panel } from "./widgets.js";

const UNJUDGED = {
  Crashed: "The run has ended with an exception, so it has not passed.",
  "Not ended": "The run has not ended, or a gate waits for the test. Until then it has not passed.",
  "Not kept": "A later run in the same folder has replaced this run's verdict.",
};

function Finding({ open, children }) {
  if (!open) return html`<div class="finding">${children}</div>`;
  return html`<button class="finding" onClick=${open}>${children}<span class="arrow">›</span></button>`;
}

function Gates({ at }) {
  const verdict = useView(["verdict", at.run.name], store.tick);
  if (verdict?.error) return html`<${Panel} wide title="Gates"><${Answer} of=${verdict} /><//>`;
  if (!verdict || verdict.stale || verdict.word === "No gates") return null;
  const opener = (place) =>
    place &&
    (() => openEvidence({ ...place, explains: explainers(at).some(({ name }) => name === place.callback) }));
  return html`<${Panel} wide title="Gates" note=${UNJUDGED[verdict.word]}>
    ${[...verdict.gates]
      .sort((a, b) => a.passed - b.passed)
      .map(
        (gate) => html`<${Finding} open=${opener(gate.place)}>
      <${Badge} tone=${gate.passed ? "passed" : "failed"}>${gate.passed ? "Passed" : "Failed"}<//><span>${gate.reason}</span>
    <//>`,
      )}
  <//>`;
}

// The stage's own findings, the alarms of the others, and all about the training set.
function Findings({ at }) {
  const all = useView(["findings", at.run.name], at.run.passes.map(({ number }) => number).join());
  const others = (!all?.stale && all?.findings) || [];
  const elsewhere = others.filter(({ stage, alarm }) => stage !== at.stage && (alarm || stage === "train"));
  const findings = [...at.summary.findings, ...elsewhere].sort((a, b) => b.alarm - a.alarm);
  const when = ({ stage, alarm, number, epoch }) =>
    stage !== at.stage ? stage : (alarm || number !== at.pass.number) && `epoch ${epoch}`;
  return html`<${Panel} title="Findings" tall=${findings.length > 6}>
    ${findings.map(
      (one) => html`<${Finding} open=${() => openEvidence(one)}>
      ${one.alarm && html`<${Badge} tone="failed">Alarm<//>`}<span>${one.sentence}</span>
      ${when(one) && html`<span class="note when">${when(one)}</span>`}
    <//>`,
    )}
    ${Object.entries(at.summary.faults).map(
      ([name, why]) => html`
      <${Finding}><${Badge}>Did not run<//><span>${name}: ${why}</span><//>`,
    )}
  <//>`;
}

export function Overview({ at }) {
  const { name: metric, title, share } = at.summary.headline;
  const lines = (callbacks, figure, heading) =>
    callbacks.map(({ name }) => [
      heading && callbacks.length < 2 ? heading : name,
      `${name}/${at.stage}/${figure}`,
    ]);
  const headlines = [
    ...lines(ofKind(at, "Recorder"), metric, "all"),
    ...lines(ofKind(at, "SliceMetrics"), `worst_${metric}`, "worst slice"),
    ...lines(ofKind(at, "Interventions"), `worst_${metric}`, "worst condition"),
    ...lines(ofKind(at, ...ATTACKS), metric),
  ].filter(([, name]) => name in at.history.scalars);
  return html`
    <${Gates} at=${at} />
    <${Findings} at=${at} />
    ${headlines.length > 0 && html`<${Panel} title=${title}><${History} unit=${share} at=${at} names=${headlines} /><//>`}
    ${ofKind(at, "Recorder", "TrainingAudit").map((callback) => html`<${Sheets} key=${callback.name} at=${at} callback=${callback} />`)}
    ${ofKind(at, ...ATTACKS).map((callback) => html`<${Robustness} key=${callback.name} at=${at} callback=${callback} />`)}
    ${
      explainers(at).length > 0 &&
      html`<${Panel} title="Drift from the previous pass" action=${html`<button onClick=${() => go({ view: "Explanations" })}>Probes</button>`}>
      <${History} at=${at} names=${lines(explainers(at), "drift")} />
    <//>`
    }`;
}
