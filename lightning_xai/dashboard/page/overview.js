// The Overview: verdicts, findings and curves, each leading to its evidence.
const isAlarm = (name) => name.includes("/alarm/");
const ATTACKS = ["FGSM", "PGD", "StrongAttack"];
const explainers = (summary, stage) =>
  Object.keys(summary.callbacks).filter((name) => ["probes", "rules"].some((table) => `${name}/${stage}/${table}` in summary.tables));

// Where a callback's evidence is, as a change of the page's state.
function evidenceOf(at, callback) {
  const tab = { Recorder: at.summary.task === "classification" && "Slices", SliceMetrics: "Slices", PairedErrors: "Paired errors", Interventions: "Conditions" }[at.summary.callbacks[callback]];
  if (tab) return { tab, slice: at.summary.callbacks[callback] === "SliceMetrics" ? "worst" : null };
  return explainers(at.summary, at.stage).includes(callback) ? { tab: "Explanations", method: callback } : { tab: "Tables", tablesOf: callback };
}

function Evidence({ at, callback, children }) {
  if (!(callback in at.summary.callbacks)) return html`<div class="finding">${children}</div>`;
  return html`<button class="finding" onClick=${() => at.go(evidenceOf(at, callback))}>${children}<span class="arrow">›</span></button>`;
}

function Gates({ at }) {
  const verdict = useView(["verdict", at.run.name], at.tick);
  if (!verdict?.gates || (verdict.finished && !verdict.gates.length)) return null;
  return html`<${Panel} wide title="Gates" note=${!verdict.finished && "The run has not ended, or a gate waits for the test. Until then it has not passed."}>
    ${[...verdict.gates].sort((a, b) => a.passed - b.passed).map((gate) => html`
      <${Evidence} at=${at} callback=${gate.metric.split("/")[0]}>
        <span class="badge ${gate.passed ? "passed" : "failed"}">${gate.passed ? "Passed" : "Failed"}</span><span>${gate.reason}</span>
      <//>`)}
  <//>`;
}

function Robustness({ at, callback }) {
  const table = useView(["table", at.run.name, at.number, `${callback}/${at.stage}/by_epsilon`, 0]);
  const size = (text) => text.split("/").map(Number).reduce((top, bottom) => top / bottom);
  return html`<${Panel} title="${at.summary.headline.title} under attack: ${callback}" action=${html`<button onClick=${() => at.go(evidenceOf(at, callback))}>Examples</button>`}>
    <${Answer} of=${table}>${({ cells }) => html`<${Chart} unit=${at.summary.headline.share} xLabel="epsilon" x=${cells.map(([epsilon]) => size(epsilon))}
      ticks=${cells.map(([epsilon]) => epsilon)} lines=${[[`robust ${at.summary.headline.name}`, cells.map((row) => row[1])]]} />`}<//>
  <//>`;
}

function Overview({ at }) {
  const scalar = (callback, name) => `${callback}/${at.stage}/${name}`;
  const each = (kinds, title, name) => named(at.summary, ...kinds).map((callback) => [title ?? callback, scalar(callback, name)]);
  const { name: metric, title, share } = at.summary.headline;
  const headlines = [...each(["Recorder"], "all", metric), ...each(["SliceMetrics"], "worst slice", `worst_${metric}`),
    ...each(["Interventions"], "worst condition", `worst_${metric}`), ...each(ATTACKS, null, metric)];
  const methods = explainers(at.summary, at.stage);
  return html`
    <${Gates} at=${at} />
    <${Panel} title="Findings">
      ${Object.entries(at.summary.findings).sort(([a], [b]) => isAlarm(b) - isAlarm(a)).map(([name, sentence]) => html`
        <${Evidence} at=${at} callback=${name.split("/")[0]}>${isAlarm(name) && html`<span class="badge failed">Alarm</span>`}<span>${sentence}</span><//>`)}
      ${Object.entries(at.summary.faults).map(([name, why]) => html`<div class="finding"><span class="badge">Did not run</span><span>${name}: ${why}</span></div>`)}
    <//>
    ${headlines.length > 0 && html`<${Panel} title=${title}><${History} unit=${share} at=${at} names=${headlines} /><//>`}
    ${named(at.summary, "Recorder", "TrainingAudit").map((callback) => html`<${Sheets} at=${at} callback=${callback} />`)}
    ${named(at.summary, ...ATTACKS).map((callback) => html`<${Robustness} at=${at} callback=${callback} />`)}
    ${methods.length > 0 && html`<${Panel} title="Drift from the previous pass" action=${html`<button onClick=${() => at.go({ tab: "Explanations" })}>Probes</button>`}>
      <${History} at=${at} names=${methods.map((callback) => [callback, scalar(callback, "drift")])} />
    <//>`}`;
}
