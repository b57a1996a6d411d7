// The Overview: verdicts, findings and curves, each leading to its evidence.
import { History } from "./charts.js";
import { Robustness } from "./conditions.js";
import { ATTACKS, explainers, ofKind, openEvidence, passesOf, stay } from "./place.js";
import { html } from "./preact.js";
import { useView } from "./server.js";
import { Sheets } from "./sheets.js";
import { go, store } from "./store.js";
import { Answer, Badge, Panel } from "./widgets.js";

const isAlarm = (name) => name.includes("/alarm/");

function Finding({ open, children }) {
  if (!open) return html`<div class="finding">${children}</div>`;
  return html`<button class="finding" onClick=${open}>${children}<span class="arrow">›</span></button>`;
}

function Gates({ at }) {
  const verdict = useView(["verdict", at.run.name], store.tick);
  if (verdict?.error) return html`<${Panel} wide title="Gates"><${Answer} of=${verdict} /><//>`;
  if (!verdict || verdict.stale || (verdict.finished && !verdict.gates.length)) return null;
  const opener = (place) =>
    place &&
    (() => openEvidence({ ...place, explains: explainers(at).some(({ name }) => name === place.callback) }));
  return html`<${Panel} wide title="Gates" note=${!verdict.finished && "The run has not ended, or a gate waits for the test. Until then it has not passed."}>
    ${[...verdict.gates]
      .sort((a, b) => a.passed - b.passed)
      .map(
        (gate) => html`<${Finding} open=${opener(gate.place)}>
      <${Badge} tone=${gate.passed ? "passed" : "failed"}>${gate.passed ? "Passed" : "Failed"}<//><span>${gate.reason}</span>
    <//>`,
      )}
  <//>`;
}

// The findings of one stage. `at` may be of another stage than the chosen one.
function findingsOf(at, summary, stage) {
  return summary.callbacks.flatMap((callback) =>
    Object.entries(callback.findings).map(([name, sentence]) => {
      const place = { ...callback, stage, callback: callback.name, slice: "worst" };
      const confuses = name.includes("confusion_");
      const open = () =>
        confuses ? stay({ view: "Confusions", pass: callback.number, confusion: null }) : openEvidence(place);
      const when =
        stage !== at.stage
          ? stage
          : (isAlarm(name) || callback.number !== at.pass.number) && `epoch ${callback.epoch}`;
      return { sentence, alarm: isAlarm(name), open, when };
    }),
  );
}

function Findings({ at }) {
  const training = at.stage !== "train" && passesOf(at.run, "train").at(-1);
  const audit = useView(training && ["summary", at.run.name, training.number]);
  const findings = [
    ...findingsOf(at, at.summary, at.stage),
    ...(audit?.callbacks && !audit.stale ? findingsOf(at, audit, "train") : []),
  ];
  return html`<${Panel} title="Findings" tall=${findings.length > 6}>
    ${findings
      .sort((a, b) => b.alarm - a.alarm)
      .map(
        ({ sentence, alarm, open, when }) => html`<${Finding} open=${open}>
      ${alarm && html`<${Badge} tone="failed">Alarm<//>`}<span>${sentence}</span>${when && html`<span class="note when">${when}</span>`}
    <//>`,
      )}
    ${Object.entries(at.summary.faults).map(([name, why]) => html`<${Finding}><${Badge}>Did not run<//><span>${name}: ${why}</span><//>`)}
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
