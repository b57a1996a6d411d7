// Samples, a page at a time.
import { ColourKey } from "./explanation.js";
import { sampleOpener, stay } from "./place.js";
import { html } from "./preact.js";
import { REPORT, source } from "./report.js";
import { useView } from "./server.js";
import { store } from "./store.js";
import { Answer, Empty, linkTo, Pager, Prediction } from "./widgets.js";

function Figure({ at, number, sample, letters }) {
  const { explanation } = sample;
  return html`<figure class="sample ${sample.text || explanation?.card ? "prose" : ""}" ...${linkTo(sampleOpener(at, sample.id, number))}>
    ${[sample.picture, explanation?.map].map((picture) => picture && html`<img src=${source(picture)} alt="" />`)}
    ${sample.text && html`<blockquote>${sample.text}</blockquote>`}
    <figcaption>
      <span class="note id">id ${sample.id}</span><span>${sample.label}</span>
      ${sample.borrowed && html`<span class="note">as ${letters[1]} saw it</span>`}
      ${sample.predictions.map((one, index) => html`<${Prediction} ...${one} prefix=${letters && `${letters[index]} `} />`)}
    </figcaption>
  </figure>`;
}

// A question begins with a view, a run and a pass. `letters` name the two passes of a pair.
export function Gallery({ at, question, letters }) {
  const page = REPORT ? 0 : Number(store.view.page ?? 0);
  const answer = useView([...question, page]);
  return html`<${Answer} of=${answer}>${({ samples, count, unlabelled }) => html`
    ${unlabelled && html`<p class="note">This pass has no labels, so these are all its samples.</p>`}
    ${!count && html`<${Empty}>There are none.<//>`}
    <${ColourKey} of=${samples.find(({ explanation }) => explanation?.map)?.explanation} />
    <div class="gallery">${samples.map((sample) => html`<${Figure} at=${at} number=${question[2]} sample=${sample} letters=${letters} />`)}</div>
    <${Pager} page=${page} of=${answer} set=${(next) => stay({ page: next || null })} />`}<//>`;
}
