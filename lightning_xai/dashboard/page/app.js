// The frame: the run picker, the slider, the tabs and the theme.
const TABS = { Overview, Slices, "Paired errors": Paired, Conditions, Explanations, Tables };
const POLL_MILLISECONDS = 3000;

// TensorBoard tells a plugin nothing of its theme, but marks its own body, which has the same origin.
function useTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)");
  const host = !REPORT && parent !== window && parent.document.body;
  const isDark = () => (host ? host.classList.contains("dark-mode") : system.matches);
  const [dark, setDark] = useState(isDark);
  useEffect(() => {
    system.onchange = () => setDark(isDark());
    if (host) new MutationObserver(() => setDark(isDark())).observe(host, { attributeFilter: ["class"] });
  }, []);
  document.documentElement.dataset.theme = dark ? "dark" : "light";
}

function Problems({ messages = [] }) {
  return messages.length > 0 && html`<${Panel} wide title="Left out">${messages.map((message) => html`<p class="note">${message}</p>`)}<//>`;
}

function Run({ runs, problems, state, go, tick }) {
  const run = runs.find(({ name }) => name === state.runName) ?? runs[0];
  const stages = [...new Set(run.passes.map(({ stage }) => stage))];
  const stage = stages.includes(state.stage) ? state.stage : stages.find((name) => name !== "train") ?? stages[0];
  const passes = run.passes.filter((one) => one.stage === stage);
  // With no pass chosen, the page follows the newest.
  const here = passes.find(({ number }) => number === state.number) ?? passes.at(-1);
  const summary = useView(["summary", run.name, here.number]);
  const history = useView(["history", run.name, stage], passes.at(-1).number);
  const move = (change) => go(change.number === passes.at(-1).number ? { ...change, number: null } : change);
  // The views show the pass whose summary has come, so that they never mix two.
  const [, shownRun, number] = summary ? JSON.parse(summary.key) : [];
  const ready = shownRun === run.name && passes.some((one) => one.number === number) && history && (history.error || history.key === JSON.stringify(["history", run.name, stage]));
  const at = { ...state, runs, run, stage, passes, number, settled: number === here.number, summary, history, tick, go: move };
  const View = TABS[state.tab];
  return html`
    <header class="top">
      <div class="controls">
        <${Picker} label="Run" value=${run.name} options=${runs.map(({ name }) => [name, name])} set=${(runName) => go({ runName, number: null })} />
        ${stages.length > 1 && html`<${Picker} label="Stage" value=${stage} options=${stages.map((name) => [name, name])} set=${(stage) => go({ stage, number: null })} />`}
        <label class="field slider">
          <input type="range" aria-label="Pass" min="0" max=${passes.length - 1} value=${passes.indexOf(here)} disabled=${passes.length < 2}
            onInput=${(event) => move({ number: passes[event.target.value].number })} />
          <output>${passTitle(passes, here)}</output>
        </label>
      </div>
      <nav role="tablist">${Object.keys(TABS).map((tab) => html`<button role="tab" aria-selected=${tab === state.tab} onClick=${() => go({ tab })}>${tab}</button>`)}</nav>
    </header>
    <main aria-busy=${!ready || summary.stale}>
      <${Problems} messages=${problems} />
      ${ready && (summary.error || history.error ? html`<p class="empty error">${summary.error ?? history.error}</p>` : html`<${View} at=${at} />`)}
    </main>`;
}

function App() {
  const [state, setState] = useState({ tab: "Overview", ...REPORT?.start });
  const [tick, setTick] = useState(0);
  const listing = useView(["runs"], tick);
  const known = useRef([]);
  useTheme();
  useEffect(() => {
    if (!REPORT) setInterval(() => innerWidth > 0 && !document.hidden && setTick((before) => before + 1), POLL_MILLISECONDS);
  }, []);
  const runs = (known.current = listing?.runs ?? known.current);
  if (runs.length) return html`<${Run} runs=${runs} problems=${listing?.problems} state=${state} tick=${tick} go=${(change) => setState((before) => ({ ...before, ...change }))} />`;
  return listing && html`<p class="empty">${listing.error ?? listing.problems?.[0] ?? "No pass is stored under this log directory yet. Add lightning_xai's callbacks to a Trainer, and its first validation will show here."}</p>`;
}

function render() {
  document.head.append(Object.assign(document.createElement("style"), { textContent: STYLES }));
  htmPreact.render(html`<${App} />`, document.body.appendChild(document.createElement("div")));
}
