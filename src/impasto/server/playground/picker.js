// The row of models, and the user's choice among them.

import { fill, h } from "./dom.js";
import { stateOf } from "./health.js";
import { Store } from "./storage.js";

const OUTPUTS = { picture: "Images", video: "Video", "video with sound": "Video with audio", sound: "Audio" };
const TASKS = { chat: "Chat", speech: "Speech", transcribe: "Transcripts" };

export class Picker {
  #element = document.querySelector("#picker");
  #store = new Store("", "picker", () => {}); // without storage, the address still holds the choice
  #rows = new Map();

  constructor(onChange) {
    addEventListener("hashchange", onChange);
    this.#element.addEventListener("change", ({ target }) => {
      this.#store.draft = target.value;
      location.replace(hashOf(target.value));
      onChange();
    });
  }

  /** The model in the address, so that each tab keeps its own. Failing that, it is the last one chosen, or the first. */
  get chosen() {
    const ids = [...this.#rows.keys()];
    return ids.find((id) => hashOf(id) === location.hash) ?? ids.find((id) => id === this.#store.draft) ?? ids[0];
  }

  /** Lists these cards' models. A row that stays is not made again, which would lose the keyboard's focus. */
  list(cards) {
    const before = [...this.#rows.keys()];
    this.#rows = new Map(cards.map(({ id }) => [id, this.#rows.get(id) ?? rowOf(id)]));
    for (const card of cards) fill(this.#rows.get(card.id).makes, makes(card));
    if (before.length !== cards.length || cards.some(({ id }, index) => id !== before[index])) {
      fill(this.#element, [...this.#rows.values()].map((row) => row.element));
    }
    this.#element.hidden = cards.length < 2;
    if (this.#element.hidden) fill(this.#element);
    if (cards.length > 1 && !location.hash) location.replace(hashOf(this.chosen));
  }

  show(health) {
    const { chosen } = this;
    for (const [id, { input, state }] of this.#rows) {
      const { label, tone } = stateOf(health, id);
      fill(state, label).dataset.tone = tone;
      if (id !== chosen || input.checked) continue;
      input.checked = true;
      input.scrollIntoView({ block: "nearest" });
    }
  }
}

const hashOf = (model) => `#${new URLSearchParams({ model })}`;

function rowOf(id) {
  const [input, makes, state] = [h("input", { type: "radio", name: "model", value: id }), h("span"), h("span")];
  const element = h("label", { title: id }, input, h("strong", {}, id), " ", h("small", {}, makes, " ", state));
  return { element, input, makes, state };
}

function makes({ output, fields, capabilities }) {
  if (!capabilities) return OUTPUTS[output] ?? (fields ? "Media" : "");
  const { tasks, outputs } = capabilities;
  if (tasks.includes("chat")) return outputs.includes("audio") ? "Voice chat" : TASKS.chat;
  return tasks.map((task) => TASKS[task] ?? task).join(", ") || "JSON";
}
