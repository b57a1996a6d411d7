// The top of the page: the run, the pass, the views, and what has happened meanwhile.
import { openRun, openStage, runNamed, stay } from "./place.js";
import { html, useRef } from "./preact.js";
import { REPORT } from "./report.js";
import { adjust, go, store, update } from "./store.js";
import { passTitle } from "./text.js";
import { Picker } from "./widgets.js";

export const ALL_RUNS = "All runs";

function PassSlider({ place }) {
  const { passes, pass } = place;
  const slide = (event) => {
    store.following = false;
    adjust({ pass: passes[event.target.value].number });
  };
  const follow = (event) => update({ following: event.target.checked });
  return html`
    <label class="field slider">
      <input type="range" aria-label="Pass" min="0" max=${passes.length - 1} value=${passes.indexOf(pass)} disabled=${passes.length < 2} onInput=${slide} />
      <output>${passTitle(passes, pass)}</output>
    </label>
    ${!REPORT && html`<label class="field"><input type="checkbox" checked=${store.following} onChange=${follow} />Follow new passes</label>`}`;
}

function Controls({ place }) {
  const stages = [...new Set(place.run.passes.map(({ stage }) => stage))];
  return html`<div class="controls">
    <${Picker} label="Run" value=${place.run.name} options=${store.runs.map(({ name }) => name)} set=${openRun} />
    ${stages.length > 1 && html`<${Picker} label="Stage" value=${place.stage} options=${stages} set=${openStage} />`}
    <${PassSlider} place=${place} />
  </div>`;
}

// The newest pass, if it has come while this stage has been open.
function useArrival(place) {
  const known = useRef({});
  if (!place) return null;
  const [key, newest] = [`${place.stage} ${place.run.name}`, place.passes.at(-1)];
  if (known.current.key !== key || place.pass === newest) known.current = { key, number: newest.number };
  return newest.number !== known.current.number && newest;
}

function Notices({ place }) {
  const arrived = useArrival(place);
  const { offline, notice, newRuns, problems } = store;
  const size = REPORT && place && REPORT.sizes[place.run.name];
  return html`<div class="notices" role="status">
    ${offline && html`<p class="error">TensorBoard does not answer. What is shown may be out of date.</p>`}
    ${notice && html`<p>${notice}</p>`}
    ${arrived && html`<p>A new pass has come. <button onClick=${() => stay({ pass: arrived.number })}>Show epoch ${arrived.epoch}</button></p>`}
    ${newRuns.length > 0 && html`<p>New run: ${newRuns.join(", ")} <button onClick=${() => update({ newRuns: [] })}>Dismiss</button></p>`}
    ${size > place?.run.passes.length && html`<p class="note">This report holds ${place.run.passes.length} of the run's ${size} passes. TensorBoard's XAI tab has all.</p>`}
    ${problems.map((message) => html`<p>Left out: ${message}</p>`)}
  </div>`;
}

export function Header({ place, views, chosen }) {
  const open = (view) =>
    go({
      view,
      run:
        view === ALL_RUNS
          ? store.view.run
          : (place?.run.name ?? runNamed(store.view.run)?.name ?? store.runs[0].name),
    });
  return html`<header class="top">
    ${place && html`<${Controls} place=${place} />`}
    <nav role="tablist">
      ${views.map((view) => html`<button role="tab" aria-selected=${view === chosen} onClick=${() => open(view)}>${view}</button>`)}
      ${store.waiting > 0 && html`<span class="loading note">Loading…</span>`}
    </nav>
  </header>
  <${Notices} place=${place} />`;
}
