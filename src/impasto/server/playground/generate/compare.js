// Compares an exact run with an accelerated one, from the same seed, one after the other.

import { h } from "../dom.js";
import { runJob } from "./jobs.js";
import { EXACT } from "./methods.js";
import { progressOf } from "./progress.js";
import { psnr } from "./psnr.js";
import { fact, resultOf, seconds, workOf } from "./result.js";

/** `studio` has `show(...elements)`, `keep(outputs)` and `actions`. */
export async function compare(given, method, studio, signal) {
  // Previews would add to both times.
  const settings = { ...given, n: undefined, previews: false };
  const left = progressOf(settings.task, EXACT.label, "Runs next");
  const right = progressOf(settings.task, method.label);
  studio.show(h("div.outputs", {}, left.element, right.element));

  // The accelerated run goes first, so that whatever the server caches can only favour the exact one.
  const [fast] = await runJob(settings, method, right, signal);
  const fastResult = resultOf(fast, studio.actions);
  right.element.replaceWith(fastResult);
  studio.keep([fast]);

  // A plan brings its own step count, which the exact run must share.
  const same = { seed: fast.seed, num_inference_steps: settings.num_inference_steps ?? method.steps };
  const [exact] = await runJob({ ...settings, ...same }, EXACT, left, signal);
  studio.keep([exact]);
  studio.show(await verdict(exact, fast), h("div.outputs", {}, resultOf(exact, studio.actions), fastResult));
}

async function verdict(exact, fast) {
  const [before, after] = [exact, fast].map(({ report }) => report.inference_time_s);
  const work = workOf(fast.report);
  const decibels = exact.task === "image" ? await psnr(exact.url, fast.url) : null;
  const figures = [
    fact("Speed-up", `${(before / after).toFixed(1)}×`),
    decibels !== null && fact("PSNR", decibels === Infinity ? "Identical" : `${decibels.toFixed(1)} dB`),
    fact(`${work.unit} computed`, work.amount),
  ];
  const bars = [bar("Exact", before, Math.max(before, after)), bar("Accelerated", after, Math.max(before, after))];
  return h("div.verdict", {}, h("dl", {}, figures), h("div.timings", {}, bars.flat()));
}

function bar(label, time, longest) {
  const line = h("i");
  line.style.width = `${(100 * time) / longest}%`;
  return [h("span", {}, label), line, h("b", {}, seconds(time))];
}
