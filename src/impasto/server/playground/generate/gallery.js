// Everything made on this page, newest first, and then the videos that the server has kept.

import { button, fill, h } from "../dom.js";
import { progressOf } from "./progress.js";
import { resultOf } from "./result.js";
import { followVideo, outputsOf, storedVideos } from "./videos.js";

export class Gallery {
  constructor(actions) {
    this.actions = actions;
    this.tiles = h("div.tiles");
    this.more = h("div.more");
    this.element = h("section.gallery", { "aria-label": "Gallery" }, h("h2", {}, "Gallery"), this.tiles, this.more);
  }

  add(outputs) {
    this.tiles.prepend(...this.#results(outputs));
  }

  async loadVideos(after) {
    fill(this.more);
    try {
      const page = await storedVideos(after);
      this.tiles.append(...page.data.flatMap((video) => this.#stored(video)));
      if (page.has_more) fill(this.more, button("Show older", () => this.loadVideos(page.last_id)));
    } catch (error) {
      const again = button("Try again", () => this.loadVideos(after));
      fill(this.more, h("p.error", {}, `The stored videos cannot be listed. ${error.message}`), again);
    }
  }

  #results(outputs) {
    return outputs.map((output) => resultOf(output, this.actions));
  }

  #stored(video) {
    if (video.status === "completed") return this.#results(outputsOf(video));
    const [watcher, control] = [progressOf("video"), new AbortController()];
    const words = h("p.words", { title: video.prompt }, video.prompt);
    const caption = watcher.element.querySelector("figcaption");
    caption.prepend(words);
    caption.append(h("div.actions", {}, button("Cancel", () => control.abort())));
    followVideo(video, watcher, control.signal).then(
      (outputs) => watcher.element.replaceWith(...this.#results(outputs)),
      (error) => {
        if (error === control.signal.reason) return watcher.element.remove();
        watcher.element.classList.remove("running");
        fill(caption, words, h("p.error", {}, error.message));
      },
    );
    return watcher.element;
  }
}
