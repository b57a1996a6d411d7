// The page of one sample.
import { Chart } from "./charts.js";
import { About, ColourKey, Explanation } from "./explanation.js";
import { Grid, numberColumn, textColumn } from "./grid.js";
import { closeSample, sampleOpener, titleOf } from "./place.js";
import { html } from "./preact.js";
import { REPORT, source } from "./report.js";
import { useView } from "./server.js";
import { store } from "./store.js";
import { budget, fixed, whole } from "./text.js";
import { Answer, Empty, linkTo, Panel, Prediction } from "./widgets.js";

const asText = (value) =>
  typeof value === "boolean"
    ? value
      ? "yes"
      : "no"
    : typeof value === "number" && !Number.isInteger(value)
      ? fixed(value)
      : value;

function Facts({ pairs }) {
  return html`<table class="facts"><tbody>${pairs.map(([name, value]) => html`<tr><th>${name}</th><td>${asText(value)}</td></tr>`)}</tbody></table>`;
}

function Input({ sample }) {
  const { picture, text, varies, attributes, scores } = sample;
  return html`<div class="input">
    ${picture && html`<figure><img src=${source(picture)} alt="" />${varies && html`<figcaption class="note">As another pass saw it.</figcaption>`}</figure>`}
    ${text && html`<blockquote>${text}</blockquote>`}
    ${!picture && !text && html`<p class="note">Its input is not stored. Recorder(previews=...) says of how many errors it is.</p>`}
    <div><p class="outcome">${sample.label} <${Prediction} ...${sample} /></p><${Facts} pairs=${[...attributes, ...scores]} /></div>
  </div>`;
}

function OverTime({ at, history }) {
  const opener = ({ number }) => sampleOpener(at, store.view.sample, number);
  return html`<${Panel} title="Over the epochs">
    <div class="gallery steps">${history.map(
      (one) => html`
      <figcaption class=${one.number === at.pass.number && "chosen"} ...${linkTo(!REPORT && opener(one))}><span class="note">${titleOf(at, one.number, one.epoch)}</span><${Prediction} ...${one} /></figcaption>`,
    )}
    </div>
    ${
      history.length > 1 &&
      history[0].loss != null &&
      html`<${Chart} x=${[...history.keys()]} ticks=${history.map(({ epoch }) => String(epoch))} xLabel="epoch"
      mark=${history.findIndex(({ number }) => number === at.pass.number)} lines=${[["loss", history.map(({ loss }) => loss)]]} />`
    }
  <//>`;
}

function Frames({ frames }) {
  return html`<div class="gallery frames">${frames.map(
    (frame) => html`<figure class=${frame.map ? "mapped" : "card"}>
    <figcaption><span>${frame.heading}</span><${About} of=${frame} /></figcaption><${Explanation} of=${frame} />
  </figure>`,
  )}</div>`;
}

function Methods({ at, methods }) {
  if (!methods.length)
    return html`<${Panel} wide title="Explanations"><${Empty}>It is no probe. An explainer with samples="errors" explains the errors too.<//><//>`;
  const latest = ({ frames, number }) => frames.findLast((frame) => frame.number <= number) ?? frames[0];
  const side = methods.map((method) => ({
    ...latest(method),
    heading: `${method.name}, epoch ${latest(method).epoch}`,
  }));
  const keys = [true, false].map(
    (signed) => html`<${ColourKey} of=${side.find((one) => one.signed === signed && !one.rule)} />`,
  );
  return html`
    <${Panel} wide title="Explanations">${keys}<${Frames} frames=${side} /><//>
    ${methods
      .filter(({ frames }) => frames.length > 1)
      .map(
        ({ name, frames }) => html`
      <${Panel} wide title="${name} over the epochs"><${Frames} frames=${frames.map((frame) => ({ ...frame, heading: titleOf(at, frame.number, frame.epoch) }))} /><//>`,
      )}`;
}

function Fate({ fate }) {
  const change = (one) => (one.change.startsWith("epsilon=") ? `at ${budget(one.change)}` : one.change);
  const columns = [
    textColumn("callback"),
    { title: "change", value: change },
    { title: "outcome", value: (one) => one.right, show: (one) => html`<${Prediction} ...${one} />` },
    numberColumn("epoch", "epoch", whole),
  ];
  return (
    fate.length > 0 &&
    html`<${Panel} title="Under each condition and attack"><${Grid} rows=${fate} columns=${columns} /><//>`
  );
}

function Relatives({ at, relatives }) {
  const about = (one) =>
    one.kind === "twin" ? `${one.exact ? "exact" : "near"} twin` : `similarity ${fixed(one.similarity, 2)}`;
  return (
    relatives.length > 0 &&
    html`<${Panel} title="In the training set" note="Its twins, and the neighbours that the final model sees as alike. A neighbour need not be a cause.">
    <div class="gallery">${relatives.map(
      (
        one,
      ) => html`<figure class="sample ${one.text ? "prose" : ""}" ...${linkTo(sampleOpener(at, one.id, undefined, "train"))}>
      ${one.picture && html`<img src=${source(one.picture)} alt="" />`}${one.text && html`<blockquote>${one.text}</blockquote>`}
      <figcaption>
        <span class="note id">train ${one.id}</span><span>is ${one.label}</span><span class="note">${about(one)}</span>
        ${one.suspect && html`<span class="wrong">label in doubt</span>`}
      </figcaption>
    </figure>`,
    )}</div>
  <//>`
  );
}

export function Sample({ at }) {
  const id = store.view.sample;
  const sample = useView(["sample", at.run.name, at.pass.number, id]);
  const close = html`<button onClick=${closeSample}>Close</button>`;
  return html`
    <${Panel} title="${at.stage === "train" ? "Training sample" : "Sample"} ${id}" tall action=${close}><${Answer} of=${sample}>${() => html`<${Input} sample=${sample} />`}<//><//>
    ${
      sample?.history &&
      html`<div class="panels" aria-busy=${sample.stale}>
      <${OverTime} at=${at} history=${sample.history} /><${Fate} fate=${sample.fate} /><${Relatives} at=${at} relatives=${sample.relatives} /><${Methods} at=${at} methods=${sample.methods} />
    </div>`
    }`;
}
