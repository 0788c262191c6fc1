// Shows one job large, or both jobs of a comparison with its figures.

import { address } from "../api.js";
import { fill, h } from "../dom.js";
import { taskOf } from "./card.js";
import { verdictOf } from "./compare.js";
import { EXACT } from "./methods.js";
import { placeholderOf, resultsOf } from "./result.js";

export class Viewer {
  #opened = []; // the last is on show. If it goes, the one before it returns

  constructor(library, actions) {
    this.library = library;
    this.actions = actions;
    this.element = h("section.viewer", { "aria-label": "Output", tabindex: -1 }, welcome(library.card));
  }

  get job() {
    return this.#opened.at(-1);
  }

  open(job) {
    this.#opened = [...this.#opened.filter((other) => other !== job), job];
    this.#draw();
  }

  scrollIntoView() {
    this.element.scrollIntoView({ block: "nearest" });
  }

  update(job) {
    const wasShown = job === this.job;
    if (job.status === "gone") this.#opened = this.#opened.filter((other) => other !== job);
    if (wasShown) this.#draw();
  }

  #draw() {
    const hadFocus = this.element.contains(document.activeElement);
    fill(this.element, this.job ? this.#content(this.job) : welcome(this.library.card));
    if (hadFocus) this.element.focus({ preventScroll: true });
  }

  #content(job) {
    const partner = this.library.partnerOf(job);
    const jobs = !partner ? [job] : job.record.comparedWith ? [job, partner] : [partner, job];
    const isFirstHalf = job.record.isCompared && job.status === "running";
    const isWhole = partner && jobs.every(({ status }) => status === "completed");
    const results = jobs.flatMap((each) => resultsOf(each, this.actions));
    return [
      isWhole && verdictOf(...jobs),
      h("div.outputs", {}, isFirstHalf && placeholderOf(job.record.task, EXACT.label), results),
    ];
  }
}

function welcome(card) {
  const made = { image: "images", video: "video", audio: "audio" }[taskOf(card)];
  const key = (name) => h("kbd", {}, name);
  return h(
    "div.welcome",
    {},
    h("img", { src: address("/playground/icon.svg"), alt: "" }),
    h("h2", {}, made ? `This model makes ${made}` : "Nothing is made yet"),
    h("p", {}, "Generate runs it once. Compare runs it exact and accelerated, from the same seed, and times both."),
    h("p.keys", {}, key("Ctrl"), " ", key("Enter"), " generates, and ", key("Esc"), " cancels."),
  );
}
