// Compares an exact run with an accelerated one, from the same seed, one after the other.

import { fill, h } from "../dom.js";
import { EXACT } from "./methods.js";
import { psnr } from "./pixels.js";
import { fact, seconds, workOf } from "./result.js";

/** `run(settings, method, links)` runs one job to its end, and returns it. */
export async function compare(given, method, run) {
  // Previews would add to both times. A plan brings its own step count, which the exact run must share.
  const steps = given.num_inference_steps?.trim() || String(method.steps ?? "");
  const settings = { ...given, n: "", previews: false, num_inference_steps: steps };
  // The accelerated run goes first, so that whatever the server caches can only favour the exact one.
  await finishComparison(await run(settings, method, { isCompared: true }), run);
}

/** Runs the exact half of a comparison whose accelerated job has been completed. */
export function finishComparison(fast, run) {
  return run(fast.settingsFor(fast.outputs[0]), EXACT, { comparedWith: fast.record.id });
}

/** Shows the figures of a comparison whose two jobs have been completed. */
export function verdictOf(exact, fast) {
  const [before, after] = [exact, fast].map(({ record }) => record.report.inference_time_s);
  const work = workOf(fast.record.report);
  const figures = [
    fact("Speed-up", `${(before / after).toFixed(1)}×`),
    exact.record.task === "image" && fact("PSNR", psnrOf(exact, fast)),
    fact(`${work.unit} computed`, work.amount),
  ];
  const bars = [bar("Exact", before, Math.max(before, after)), bar("Accelerated", after, Math.max(before, after))];
  return h("div.verdict", {}, h("dl", {}, figures), h("div.timings", {}, bars.flat()));
}

/** Returns an element that shows the PSNR once it has been measured. */
function psnrOf(exact, fast) {
  const value = h("span", {}, "–");
  psnr(exact.outputs[0].blob, fast.outputs[0].blob).then((decibels) => {
    fill(value, decibels === Infinity ? "Identical" : `${decibels.toFixed(1)} dB`);
  });
  return value;
}

function bar(label, time, longest) {
  const line = h("i");
  line.style.width = `${(100 * time) / longest}%`;
  return [h("span", {}, label), line, h("b", {}, seconds(time))];
}
