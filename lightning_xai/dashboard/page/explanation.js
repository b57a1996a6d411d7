// One sample's explanation: a map on its picture, or a card of words, bars or a rule.
import { html } from "./preact.js";
import { source } from "./report.js";
import { fixed } from "./text.js";

function Bars({ bars, signed, shares }) {
  const top = shares ? 1 : Math.max(...bars.map((bar) => Math.abs(bar.value))) || 1;
  const scale = (signed ? 50 : 100) / top;
  const place = ({ value }) => ({
    width: `${Math.abs(value) * scale}%`,
    marginLeft: `${signed ? 50 + Math.min(value, 0) * scale : 0}%`,
  });
  return (
    bars.length > 0 &&
    html`<table class="bars"><tbody>${bars.map(
      (bar) => html`<tr>
    <td>${bar.name}</td>
    <td class="bar"><i class=${signed && (bar.value > 0 ? "for" : "against")} style=${place(bar)} /></td>
    <td class="number">${fixed(bar.value, shares ? 2 : 3)}${bar.error > 0 && html` <small>± ${fixed(bar.error)}</small>`}</td>
  </tr>`,
    )}</tbody></table>`
  );
}

function Card({ card, signed }) {
  const tint = (shade) => ({
    background: `rgb(var(${shade > 0 ? "--for" : "--against"}) / ${0.5 * Math.abs(shade)})`,
  });
  return html`
    ${card.words.length > 0 && html`<p class="words">${card.words.map(([text, shade]) => html`<span style=${tint(shade)}>${text}</span>`)}</p>`}
    ${card.lines.map((line, index) => html`<p class=${index ? "note" : "rule"}>${line}</p>`)}
    <div class="gallery">
      ${card.pictures.map(([caption, picture]) => html`<figure><img src=${source(picture)} alt="" /><figcaption class="note">${caption}</figcaption></figure>`)}
      <${Bars} bars=${card.classes} shares /><${Bars} bars=${card.bars} signed=${signed} />
    </div>`;
}

// What a map is about: the class that it explains, and how well LIME's line fits.
export function About({ of }) {
  const pieces = [
    of.explains && `for ${of.explains}`,
    of.fit != null && `R² ${fixed(of.fit, 2)}`,
    of.empty && "empty map",
  ];
  return html`<span class="note about">${pieces.filter(Boolean).join(", ")}</span>`;
}

export function Explanation({ of, opacity = 1 }) {
  if (of.map)
    return html`<span class="layers"><img src=${source(of.picture)} alt="" /><img class="map" src=${source(of.map)} alt="" style=${{ opacity }} /></span>`;
  if (of.card) return html`<${Card} card=${of.card} signed=${of.signed} />`;
  return of.rule
    ? html`<p class="rule">${of.rule}</p>`
    : html`<p class="note">The input that was explained is not stored.</p>`;
}

export function ColourKey({ of }) {
  if (!of || of.rule) return null;
  if (of.signed)
    return html`<span class="key note">against <i class="signed" /> for what is explained</span>`;
  return html`<span class="key note">${of.map ? html`matters little <i /> matters most` : "Longer or darker matters more."}</span>`;
}
