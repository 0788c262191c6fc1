// Each model's panel. A panel that is not on show is only detached from the page, so its run goes on.

import { address } from "./api.js";
import { h } from "./dom.js";
import * as generate from "./generate/panel.js";
import * as voice from "./voice/panel.js";

// A panel is a module that exports `title`, `suits(card)` and `mount(card)`. That returns a handle,
// `{element, setReady(ready), update(card), show(), hide()}`, whose last three are optional.
const KINDS = [generate, voice];

export class Panels {
  #mounted = new Map();
  #shown = null;

  /** Puts a model's panel on show, mounting it the first time. Returns the panel's title. */
  show(card) {
    if (!this.#mounted.has(card.id)) this.#mounted.set(card.id, mount(card));
    const panel = this.#mounted.get(card.id);
    if (panel !== this.#shown) this.#replace(panel);
    return panel.title;
  }

  /** Shows an element in place of any panel. */
  cover(element) {
    this.#replace({ handle: { element } });
  }

  /** Passes on new LoRAs, plans and limits. Any other change to a card drops its panel, which `show` then mounts again. */
  update(cards) {
    for (const [id, panel] of this.#mounted) {
      const card = cards.find((card) => card.id === id);
      if (card && contentOf(card) === contentOf(panel.card)) continue;
      if (card && panel.handle.update && formOf(card) === formOf(panel.card)) {
        panel.handle.update((panel.card = card));
      } else {
        panel.handle.setReady(false);
        this.#mounted.delete(id);
      }
    }
  }

  /** Tells each panel for which `accepts(model)` has changed. */
  setReady(accepts) {
    for (const [id, panel] of this.#mounted) {
      if (panel.ready !== accepts(id)) panel.handle.setReady((panel.ready = accepts(id)));
    }
  }

  #replace(panel) {
    this.#shown?.handle.hide?.();
    this.#shown = panel;
    document.querySelector("main").replaceChildren(panel.handle.element);
    panel.handle.show?.();
  }
}

const contentOf = (card) => JSON.stringify({ ...card, created: null, status: null });
const formOf = (card) => contentOf({ ...card, loras: null, plans: null, lora_targets: null, limits: null });

function mount(card) {
  const kind = KINDS.find((kind) => kind.suits(card));
  return { card, title: kind?.title ?? "Playground", handle: kind?.mount(card) ?? placeholder(card) };
}

/** A card has no limits until its model has loaded for the first time. */
function placeholder({ id, limits }) {
  const docs = h("a", { href: address("/docs") }, "its routes");
  const text = limits ? ["This page has no panel for this model. Call it through ", docs, "."] : "Its panel appears once it has loaded.";
  return { element: h("div.placeholder", {}, h("h2", {}, id), h("p", {}, text)), setReady() {} };
}
