// Shows a running job's latest preview and its progress.

import { fill, h } from "../dom.js";
import { imageOf } from "./media.js";

/** Returns a job's watcher, and its `element`. */
export function progressOf(task, label, words = "Waiting for the first step") {
  const canvas = h("div.blank");
  const bar = h("progress", { max: 1, value: 0, "aria-label": "Progress" });
  const text = h("p.hint", {}, words);
  const frame = h("div.frame", {}, canvas, label && h("span.badge", {}, label));
  let asked = 0;
  let shown = 0;
  return {
    element: h(`figure.result.running.${task}`, {}, frame, h("figcaption", {}, bar, text)),

    progress({ fraction, step, steps, outputs = 1 }) {
      bar.value = fraction;
      const place = outputs > 1 || !steps ? `${Math.floor(100 * fraction)}%` : `Step ${step} of ${steps}`;
      fill(text, fraction < 1 ? place : "Decoding");
    },

    /** Shown only once loaded, so that nothing flickers, and a job that has just ended leaves no broken image. */
    preview(url) {
      const [image, turn] = [imageOf(url, "Preview"), ++asked];
      image.addEventListener("load", () => {
        if (turn > shown) fill(canvas, image);
        shown = Math.max(shown, turn);
      });
    },
  };
}
