// All runs at a glance.
import { Grid, textColumn } from "./grid.js";
import { openRun } from "./place.js";
import { html } from "./preact.js";
import { useView } from "./server.js";
import { store } from "./store.js";
import { fixed, hasWords, inOrder } from "./text.js";
import { Answer, Badge, Panel, Search } from "./widgets.js";

const VERDICT_TONES = { Passed: "passed", Failed: "failed", Crashed: "failed", Unreadable: "failed" };
const VERDICT_ORDER = ["Failed", "Crashed", "Unreadable", "Not kept", "Not ended", "No gates", "Passed"];

const figureColumn = (title, field) => ({
  title,
  kind: "figure",
  value: (line) => line[field]?.value,
  show: (line) =>
    line[field] && html`${fixed(line[field].value)}<div class="note">${line[field].about}</div>`,
});

const RUN_COLUMNS = [
  {
    ...textColumn("run", "name"),
    kind: "long",
    show: (line) => html`${line.name}<div class="note">${line.stage}, epoch ${line.epoch}</div>`,
  },
  {
    title: "verdict",
    value: (line) => VERDICT_ORDER.indexOf(line.verdict),
    show: ({ verdict }) => html`<${Badge} tone=${VERDICT_TONES[verdict]}>${verdict}<//>`,
  },
  figureColumn("headline", "headline"),
  figureColumn("worst slice", "slice"),
  figureColumn("robustness", "robustness"),
  {
    title: "alarms",
    kind: "long",
    value: (line) => line.alarms.length,
    show: ({ alarms }) =>
      alarms.length
        ? html`<${Badge} tone="failed">${alarms.length}<//> <span class="note" title=${alarms.join("\n")}>${alarms[0].split(/\. /)[0]}</span>`
        : "none",
  },
];

export function AllRuns() {
  const answer = useView(["glance"], store.tick);
  const found = (line) =>
    hasWords([line.name, line.verdict, line.slice?.about, ...line.alarms].join(" "), store.view.search);
  const failed = answer?.lines?.filter(({ verdict }) => VERDICT_TONES[verdict] === "failed").length;
  const note = answer?.lines && `${failed} of ${answer.lines.length} have failed.`;
  return html`<${Panel} wide title="All runs" note=${note} action=${html`<${Search} label="Search runs" field="search" />`}>
    <${Answer} of=${answer}>${({ lines }) => html`
      <${Grid} rows=${lines.filter(found).sort((a, b) => inOrder(a.name, b.name))} columns=${RUN_COLUMNS}
        onRow=${(line) => () => openRun(line.name, { view: "Overview", stage: null })} />`}<//>
  <//>`;
}
