// A tile for each output of each job, newest first.

import { button, fill, h } from "../dom.js";
import { resultsOf } from "./result.js";

export class Gallery {
  #groups = new Map(); // each job's tiles

  constructor(library, actions) {
    this.library = library;
    this.actions = actions;
    this.tiles = h("div.tiles");
    this.more = h("div.more");
    const heading = h("h2", {}, "Gallery");
    this.element = h("section.gallery", { "aria-label": "Gallery", tabindex: -1 }, heading, this.tiles, this.more);
  }

  /** Adds, redraws or removes one job's tiles. The others stay, so that whatever is playing plays on. */
  update(job) {
    const { jobs } = this.library;
    const group = this.#groups.get(job) ?? h("div.job");
    const hadFocus = group.contains(document.activeElement);
    if (job.status === "gone") {
      this.#groups.delete(job);
      group.remove();
    } else {
      if (!this.#groups.has(job)) this.tiles.insertBefore(group, this.#groups.get(jobs[jobs.indexOf(job) + 1]) ?? null);
      this.#groups.set(job, fill(group, resultsOf(job, this.actions)));
      if (this.library.partnerOf(job)) group.querySelector(".frame").append(h("span.badge.paired", {}, "Compared"));
    }
    if (hadFocus) this.element.focus({ preventScroll: true });
  }

  /** Adds a page of the server's videos, and offers the next one. */
  async listVideos(after) {
    fill(this.more);
    try {
      const next = await this.library.listVideos(after);
      if (next) fill(this.more, button("Show older", () => this.listVideos(next)));
    } catch (error) {
      const again = button("Try again", () => this.listVideos(after));
      fill(this.more, h("p.error", {}, `The stored videos cannot be listed. ${error.message}`), again);
    }
  }
}
