// Explanations: the probes of one method, over the epochs and beside another run's.
const PLAYBACK_MILLISECONDS = 700;

function Probe({ probe, opacity, run }) {
  if (!probe) return html`<figure class="note">not a probe in ${run}</figure>`;
  return html`<figure class="probe">
    ${probe.map && html`<span class="layers"><img src=${source(probe.picture)} alt="" /><img class="map" src=${source(probe.map)} alt="" style=${{ opacity }} /></span>`}
    <figcaption>
      ${run && html`<span class="note run" title=${run}>${run}</span>`}
      <${Prediction} right=${probe.right} prediction=${probe.prediction} />
      <span class="note">${probe.empty ? "empty map" : probe.drift != null && `drift ${fixed(probe.drift)}`}</span>
    </figcaption>
    ${probe.card && !probe.map && html`<${Card} card=${probe.card} />`}
  </figure>`;
}

function Explanations({ at }) {
  const { numbers, scalars } = at.history;
  const suffix = `/${at.stage}/empty_rate`;
  const known = Object.keys(scalars).filter((name) => name.endsWith(suffix)).map((name) => name.slice(0, -suffix.length));
  const here = explainers(at.summary, at.stage);
  const methods = [...new Set([...known, ...here, ...(at.method ? [at.method] : [])])];
  const method = at.method ?? here[0] ?? methods[0];
  const beside = at.runs.find((run) => run.name === at.beside && run !== at.run);
  const answer = useView(here.includes(method) && ["probes", at.run.name, at.number, method]);
  const theirs = useView(beside && ["probes", beside.name, counterpart(at, beside).number, method]);
  const [opacity, setOpacity] = useState(0.85);
  const [byDrift, setByDrift] = useState(false);
  const [playing, setPlaying] = useState(false);
  const ran = numbers.filter((number, index) => scalars[`${method}/${at.stage}/seconds`]?.[index] != null && at.passes.some((one) => one.number === number));
  useEffect(() => {
    const next = ran.find((number) => number > at.number);
    if (!playing || !at.settled || answer?.stale) return;
    if (next == null) return setPlaying(false);
    const timer = setTimeout(() => at.go({ number: next }), PLAYBACK_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [playing, at.number, at.settled, answer?.stale]);
  if (!method) return html`<${Panel} wide title="Explanations"><${Empty}>No explainer ran in this run.<//><//>`;

  const play = () => (!playing && at.number >= ran.at(-1) && at.go({ number: ran[0], method }), setPlaying(!playing));
  const probes = [...(answer?.probes ?? [])].sort((a, b) => byDrift * ((b.drift ?? -1) - (a.drift ?? -1)));
  const prefix = `${method}/${at.stage}/`;
  const regions = Object.keys(scalars).filter((name) => name.startsWith(`${prefix}region/`));
  const controls = html`<span class="controls">
    <${Picker} label="Method" value=${method} options=${methods.map((name) => [name, name])} set=${(method) => at.go({ method })} />
    <${Picker} label="Beside" value=${beside?.name ?? null} set=${(beside) => at.go({ beside })}
      options=${[[null, "no other run"], ...at.runs.filter((run) => run !== at.run).map(({ name }) => [name, name])]} />
    <${Picker} label="Order" value=${byDrift} options=${[[false, "fixed"], [true, "most drifted first"]]} set=${setByDrift} />
    ${probes[0]?.map && html`<label class="field">Opacity<input type="range" min="0" max="1" step="0.05" value=${opacity} onInput=${(event) => setOpacity(+event.target.value)} /></label>`}
    <button onClick=${play} disabled=${ran.length < 2}>${playing ? "Pause" : "Play"}</button>
  </span>`;
  return html`
    <${Panel} wide title=${answer?.caption || method} action=${controls} note=${theirs?.error && `${beside.name} has no ${method} in that pass.`}>
      ${!here.includes(method) ? html`<${Empty}>${method} did not run in this pass.<//>` : html`<${Answer} of=${answer}>${() => html`
        <div class="gallery probes ${probes[0].map ? "" : "cards"}">${probes.map((probe) => html`<div class="pair" key=${probe.id}>
          <p><span class="note">id ${probe.id}</span> ${probe.label}</p>
          <div class="sides"><${Probe} probe=${probe} opacity=${opacity} run=${theirs?.probes && at.run.name} />
            ${theirs?.probes && html`<${Probe} probe=${theirs.probes.find(({ id, label }) => id === probe.id && label === probe.label)} opacity=${opacity} run=${beside.name} />`}</div>
        </div>`)}</div>`}<//>`}
    <//>
    <${Sheets} at=${at} callback=${method} />
    <${Panel} title="Drift"><${History} at=${at} names=${[["from the previous pass", `${prefix}drift`], ["from the pinned pass", `${prefix}drift_pinned`]]} /><//>
    ${regions.length > 0 && html`<${Panel} title="Share of the map in each region">
      <${History} at=${at} names=${regions.map((name) => [decodeURIComponent(name.split("/").at(-1)), name])} />
    <//>`}`;
}
