// Explanations: the probes of one method, over the epochs and beside another run's.
import { History } from "./charts.js";
import { About, ColourKey, Explanation } from "./explanation.js";
import { lettersOf } from "./paired.js";
import { chosenOf, counterpart, explainers, fromPass, runNamed, sampleOpener, stay } from "./place.js";
import { html, useEffect, useState } from "./preact.js";
import { useView } from "./server.js";
import { Sheets } from "./sheets.js";
import { adjust, go, store } from "./store.js";
import { fixed } from "./text.js";
import { Answer, Empty, linkTo, Panel, Picker, Prediction } from "./widgets.js";

const PLAYBACK_MILLISECONDS = 700;

function Probe({ side, id, opacity }) {
  const probe = side.probes.find((one) => one.id === id);
  if (!probe) return html`<figure class="note">${side.heading}: not a probe</figure>`;
  const caption = html`<figcaption>
    ${side.heading && html`<span class="note side">${side.heading}</span>`}
    <${Prediction} right=${probe.right} prediction=${probe.prediction} /><${About} of=${probe} />
    ${side.drifts && probe.drift != null && html`<span class="note drift">drift ${fixed(probe.drift)}</span>`}
  </figcaption>`;
  const drawn = html`<${Explanation} of=${probe} opacity=${opacity} />`;
  return html`<figure class="probe">${probe.map ? [drawn, caption] : [caption, drawn]}</figure>`;
}

// The passes in which a callback ran.
function passesWith(at, name) {
  const { numbers, scalars } = at.history;
  return at.passes.filter(
    ({ number }) => scalars[`${name}/${at.stage}/seconds`]?.[numbers.indexOf(number)] != null,
  );
}

function Play({ at, ran, settled }) {
  const [playing, setPlaying] = useState(false);
  useEffect(() => {
    if (!playing || !settled) return;
    const next = ran.find(({ number }) => number > at.pass.number);
    if (!next) return setPlaying(false);
    const timer = setTimeout(() => adjust({ pass: next.number }), PLAYBACK_MILLISECONDS);
    return () => clearTimeout(timer);
  }, [playing, at.pass.number, settled]);
  const toggle = () => {
    stay({ pass: !playing && at.pass.number >= ran.at(-1).number ? ran[0].number : at.pass.number });
    setPlaying(!playing);
  };
  return html`<button onClick=${toggle} disabled=${ran.length < 2}>${playing ? "Pause" : "Play"}</button>`;
}

// Another run's probes, or a note that says why they are not shown.
function useBeside(at, method, run) {
  const pass = run && counterpart(at, run);
  const summary = useView(run && ["summary", run.name, pass.number]);
  const theirs =
    !summary?.stale && summary?.callbacks?.find(({ name, explains }) => explains && name === method.name);
  const same = useView(theirs && ["same_samples", at.run.name, method.number, run.name, theirs.number]);
  const answer = useView(theirs && ["probes", run.name, theirs.number, method.name]);
  const history = useView(run && ["history", run.name, at.stage], run?.passes.at(-1).number);
  if (!run) return {};
  const answers = [summary, ...(theirs ? [same, answer] : [])];
  if (answers.some((one) => !one || one.stale)) return { note: `Loading ${run.name}…` };
  const note =
    answers.find((one) => one.error)?.error ??
    (theirs ? "" : `${run.name} has no ${method.name} on that stage.`);
  return note ? { note } : { ...answer, history: history?.stale ? null : history };
}

function ProbeControls({ at, method, ran, answer }) {
  const { view } = store;
  const others = store.runs.filter((run) => run !== at.run).map(({ name }) => name);
  return html`
    <${Picker} label="Method" value=${method.name} options=${explainers(at).map(({ name }) => name)} set=${(name) => go({ method: name })} />
    ${others.length > 0 && html`<${Picker} label="Beside" value=${view.beside} options=${[[undefined, "no other run"], ...others]} set=${(beside) => go({ beside })} />`}
    <${Picker} label="Drift from" value=${view.from} options=${[[undefined, "the previous pass"], ["first", "the first pass"]]} set=${(from) => go({ from })} />
    <${Picker} label="Order" value=${view.order} options=${[[undefined, "fixed"], ["drift", "most drifted first"]]} set=${(order) => go({ order })} />
    ${
      answer?.probes?.[0].map &&
      html`<label class="field">Opacity
      <input type="range" min="0" max="1" step="0.05" value=${view.opacity ?? 0.85} onInput=${(event) => adjust({ opacity: event.target.value })} />
    </label>`
    }
    <${Play} at=${at} ran=${ran} settled=${at.settled && answer && !answer.stale} />`;
}

function Method({ at, method }) {
  const { view } = store;
  const ran = passesWith(at, method.name);
  const isFirst = method.number === ran[0]?.number;
  const base = view.from === "first" && !isFirst && ran[0];
  const answer = useView(["probes", at.run.name, method.number, method.name, ...(base ? [base.number] : [])]);
  const first = useView(base && ["probes", at.run.name, base.number, method.name]);
  const run = view.beside !== at.run.name && runNamed(view.beside);
  const beside = useBeside(at, method, run || null);
  const [a, b] = lettersOf(at);
  const sides = [
    first?.probes &&
      answer?.probes &&
      !answer.stale &&
      !first.stale && { ...first, heading: `first, epoch ${first.epoch}` },
    {
      ...answer,
      drifts: true,
      heading: (beside.probes || base) && `${beside.probes ? `${a}, ` : ""}epoch ${answer?.epoch}`,
    },
    beside.probes && { ...beside, heading: `${b}, epoch ${beside.epoch}` },
  ].filter(Boolean);
  const probes = [...(answer?.probes ?? [])].sort(
    (one, other) => (view.order === "drift") * ((other.drift ?? -1) - (one.drift ?? -1)),
  );
  const legend = beside.probes && `${a} is ${at.run.name}, and ${b} is ${run.name}.`;
  const notes = [
    fromPass(at, method),
    answer?.about,
    isFirst && "This is its first pass, so nothing has drifted yet.",
    beside.note,
    legend,
  ];
  const prefix = `${method.name}/${at.stage}/`;
  const regions = Object.keys(at.history.scalars).filter((name) => name.startsWith(`${prefix}region/`));
  const chart = (title, names) =>
    html`<${Panel} title=${title} note=${legend}><${History} at=${at} other=${beside.history} names=${names} /><//>`;
  return html`
    <${Panel} wide title=${answer?.title ?? method.name} note=${notes.filter(Boolean).join(" ")} action=${html`<${ProbeControls} at=${at} method=${method} ran=${ran} answer=${answer} />`}>
      <${Answer} of=${answer}>${() => html`<${ColourKey} of=${probes[0]} />
        <div class="gallery probes ${probes[0].map ? "" : "cards"}">${probes.map(
          ({ id, label }) => html`
          <div class="pair" key=${id} ...${linkTo(sampleOpener(at, id, method.number))}>
            <p><span class="note id">id ${id}</span> ${label}</p>
            <div class="sides">${sides.map((side) => html`<${Probe} side=${side} id=${id} opacity=${view.opacity ?? 0.85} />`)}</div>
          </div>`,
        )}
        </div>`}<//>
    <//>
    <${Sheets} at=${at} callback=${method} />
    ${chart("Drift", [
      ["from the previous pass", `${prefix}drift`],
      ["from the pinned pass", `${prefix}drift_pinned`],
    ])}
    ${
      regions.length > 0 &&
      chart(
        "Share of the map in each region",
        regions.map((name) => [decodeURIComponent(name.split("/").at(-1)), name]),
      )
    }`;
}

export function Explanations({ at }) {
  const method = chosenOf(explainers(at), store.view.method);
  return method
    ? html`<${Method} at=${at} method=${method} />`
    : html`<${Panel} wide title="Explanations"><${Empty}>No explainer ran on this stage.<//><//>`;
}
