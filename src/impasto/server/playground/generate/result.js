// Shows an output with its figures and its buttons.

import { button, h } from "../dom.js";
import { mediaOf } from "./media.js";

export const seconds = (time) => `${time.toFixed(time < 10 ? 2 : 1)} s`;

/** The block cache makes every call, and skips blocks within them. */
export function workOf(report) {
  const { blocks_computed: blocks, blocks_total, denoiser_calls_computed: calls, denoiser_calls_total } = report;
  if (calls === denoiser_calls_total && blocks < blocks_total) {
    return { unit: "Blocks", amount: `${blocks} of ${blocks_total}` };
  }
  return { unit: "Calls", amount: denoiser_calls_total ? `${calls} of ${denoiser_calls_total}` : "–" };
}

export const fact = (term, value) => h("div", {}, h("dt", {}, term), h("dd", {}, value));

/** `actions` has `reuse(output)`, and may have `open(output)`. */
export function resultOf(output, actions) {
  const { report, settings, label, seed } = output;
  const work = workOf(report);
  const facts = [fact("Seed", seed), fact("Time", seconds(report.inference_time_s)), fact(work.unit, work.amount)];
  const buttons = [
    h("a.button", { href: output.url, download: `impasto-${seed}.${output.format}` }, "Download"),
    button("Reuse", () => actions.reuse(output), { title: "Put these settings in the form" }),
    actions.open && button("Open", () => actions.open(output), { title: "Show it large" }),
  ];
  return h(
    `figure.result.${output.task}`,
    {},
    h("div.frame", {}, mediaOf(output), label && h("span.badge", {}, label)),
    h(
      "figcaption",
      {},
      h("p.words", { title: settings.prompt }, settings.prompt),
      h("dl.facts", {}, facts),
      report.warnings.map((warning) => h("p.warning", {}, warning)),
      h("div.actions", {}, buttons.filter(Boolean)),
    ),
  );
}
