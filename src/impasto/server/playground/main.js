// The page itself, with a tab for each panel that suits the served model.

import { address, json } from "./api.js";
import { fill, h } from "./dom.js";
import * as generate from "./generate/panel.js";
import { watchHealth } from "./health.js";
import * as voice from "./voice/panel.js";

// A panel is a module that exports `title`, `suits(card)` and `mount(card)`, which returns `{element, setReady(bool)}`.
const PANELS = [generate, voice];
const NO_PANEL = "This page has no panel for this model. Call it through ";

let panels = [];
let mounted;

function mount(card) {
  document.title = `${card.id} · Impasto`;
  fill(document.querySelector("#model"), h("strong", {}, card.id), h("span", {}, card.pipeline));
  panels = PANELS.filter((panel) => panel.suits(card)).map((panel) => ({
    tab: h("a", { href: `#${panel.title.toLowerCase()}` }, panel.title),
    ...panel.mount(card),
  }));
  fill(document.querySelector("#tabs"), panels.map((panel) => panel.tab));
  fill(document.querySelector("main"), panels.map((panel) => panel.element));
  const docs = h("a", { href: address("/docs") }, "its routes");
  if (!panels.length) fill(document.querySelector("main"), h("p", {}, NO_PANEL, docs, "."));
  showTab();
}

function showTab() {
  const chosen = panels.find(({ tab }) => tab.hash === location.hash) ?? panels[0];
  for (const panel of panels) {
    panel.element.hidden = panel !== chosen;
    panel.tab.setAttribute("aria-current", panel === chosen);
  }
}

addEventListener("hashchange", showTab);
watchHealth(async (state) => {
  if (state === "ok" || state === "asleep") {
    const [card] = (await json("/v1/models")).data;
    const identity = JSON.stringify({ ...card, created: null }); // a mere restart leaves the user's work in place
    if (identity !== mounted) mount(card);
    mounted = identity;
  }
  for (const panel of panels) panel.setReady(state === "ok");
});
