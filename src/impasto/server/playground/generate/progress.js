// Shows a running job's latest preview and its progress.

import { fill, h } from "../dom.js";
import { imageOf } from "./media.js";

/** Returns the `canvas` for previews, and the `bar` and `text` for progress, which all follow the job. */
export function progressOf(job) {
  const canvas = h("div.blank");
  const bar = h("progress", { max: 1, value: 0, "aria-label": "Progress" });
  const text = h("p.hint");
  let [url, asked, shown] = [null, 0, 0];

  /** Waits for it to load, so that nothing flickers, and a job that has just ended leaves no broken image. */
  function showPreview() {
    const [image, turn] = [imageOf((url = job.preview), "Preview"), ++asked];
    image.addEventListener("load", () => {
      if (turn > shown) fill(canvas, image);
      shown = Math.max(shown, turn);
    });
  }

  function update() {
    bar.value = job.progress?.fraction ?? bar.value;
    fill(text, wordsFor(job.progress));
    if (job.preview !== url) showPreview();
  }

  job.addEventListener("progress", function follow() {
    if (canvas.closest(".studio")) update();
    else job.removeEventListener("progress", follow); // another view has replaced this one
  });
  update();
  return { canvas, bar, text };
}

function wordsFor(progress) {
  if (!progress) return "Waiting for the first step";
  const { waiting, fraction, step, steps, outputs = 1 } = progress;
  if (waiting) return waiting;
  if (fraction >= 1) return "Decoding";
  return outputs > 1 || !steps ? `${Math.floor(100 * fraction)}%` : `Step ${step} of ${steps}`;
}
