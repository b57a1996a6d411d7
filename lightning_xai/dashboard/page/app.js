// The frame, which picks the view and follows the theme.
import { HOST } from "./address.js";
import { Conditions } from "./conditions.js";
import { Confusions } from "./confusions.js";
import { ALL_RUNS, Header } from "./header.js";
import { Overview } from "./overview.js";
import { Paired } from "./paired.js";
import { locate, runNamed } from "./place.js";
import { html, useEffect } from "./preact.js";
import { Explanations } from "./probes.js";
import { AllRuns } from "./runs.js";
import { Sample } from "./sample.js";
import { poll, useView } from "./server.js";
import { Slices } from "./slices.js";
import { adjust, followAddress, store, update, useStore } from "./store.js";
import { Tables } from "./tables.js";
import { Answer, Empty } from "./widgets.js";

const VIEWS = { Overview, Slices, Confusions, "Paired errors": Paired, Conditions, Explanations, Tables };
const NO_PASS =
  "No pass is stored under this log directory yet. Add lightning_xai's callbacks to a Trainer, and its first validation will show here.";

// TensorBoard tells a plugin nothing of its theme, but marks its own body, which has the same origin.
function followTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const body = HOST !== window && HOST.document.body;
  const apply = () => {
    document.documentElement.dataset.theme = (body ? body.classList.contains("dark-mode") : system.matches)
      ? "dark"
      : "light";
    update({});
  };
  system.onchange = apply;
  if (body) new MutationObserver(apply).observe(body, { attributeFilter: ["class"] });
  apply();
}

// Writes the run, the stage and the pass into the address, so that nothing that arrives later can change them.
function usePinned({ run, stage, passes, pass, gone }) {
  const { view, following } = store;
  useEffect(() => {
    if (gone) store.notice = "The pass that was asked for is no longer stored. This is the newest.";
    store.following ??= pass === passes.at(-1) && !view.sample && !view.page;
    if (innerWidth > 0) adjust({ run: run.name, stage, pass: pass.number, view: view.view ?? "Overview" });
  }, [run.name, stage, pass.number, gone, following, view.pass]);
}

function RunView({ place, View }) {
  const { run, stage, passes, pass } = place;
  usePinned(place);
  const summary = useView(["summary", run.name, pass.number]);
  const history = useView(["history", run.name, stage], passes.at(-1).number);
  // A view shows the pass whose summary has come, so that it never mixes two.
  const [, name, number] = summary ? JSON.parse(summary.key) : [];
  const shown = name === run.name && passes.find((one) => one.number === number);
  const ready = shown && history && history.key === JSON.stringify(["history", run.name, stage]);
  const failed = ready && [summary, history].find((one) => one.error);
  const at = { ...place, pass: shown, summary, history, settled: !summary?.stale };
  return html`<main aria-busy=${!ready || (summary.stale && !failed)}>
    ${!ready ? html`<${Empty}>Loading…<//>` : failed ? html`<${Answer} of=${failed} />` : html`<${View} at=${at} />`}
  </main>`;
}

function App() {
  const { runs, view, offline, problems } = useStore();
  if (!runs?.length && !view.run)
    return html`<${Empty}>${offline ? "TensorBoard does not answer." : (problems[0] ?? (runs ? NO_PASS : "Loading…"))}<//>`;
  if (!runs?.length)
    return html`<${Empty}>${runs ? `The run ${view.run} has no stored pass.` : "Loading…"}<//>`;
  const several = runs.length > 1;
  const run = view.run ? runNamed(view.run) : !several && runs[0];
  const chosen =
    !run || (several && view.view === ALL_RUNS) ? ALL_RUNS : view.view in VIEWS ? view.view : "Overview";
  const place = chosen === ALL_RUNS ? null : locate(run);
  const views = [...(several || !run ? [ALL_RUNS] : []), ...Object.keys(VIEWS)];
  return html`
    <${Header} place=${place} views=${views} chosen=${chosen} />
    ${view.run && !run && html`<p class="empty error">The run ${view.run} has no stored pass.</p>`}
    ${place ? html`<${RunView} place=${place} View=${view.sample ? Sample : VIEWS[chosen]} />` : html`<main class="whole"><${AllRuns} /></main>`}`;
}

export function render() {
  document.head.append(Object.assign(document.createElement("style"), { textContent: STYLES }));
  followTheme();
  followAddress();
  poll();
  htmPreact.render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
}
