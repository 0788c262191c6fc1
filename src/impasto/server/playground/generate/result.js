// Shows a job: its progress, why it failed, or each of its outputs with their figures and buttons.

import { button, h } from "../dom.js";
import { mediaOf } from "./media.js";
import { progressOf } from "./progress.js";
import { attributed } from "./words.js";

const DATE = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });

export const seconds = (time) => (time == null ? "–" : `${time.toFixed(time < 10 ? 2 : 1)} s`);

/** The block cache makes every call, and skips blocks within them. */
export function workOf(report) {
  const { blocks_computed: blocks, blocks_total, denoiser_calls_computed: calls, denoiser_calls_total } = report;
  if (calls === denoiser_calls_total && blocks < blocks_total) {
    return { unit: "Blocks", amount: `${blocks} of ${blocks_total}` };
  }
  return { unit: "Calls", amount: denoiser_calls_total ? `${calls} of ${denoiser_calls_total}` : "–" };
}

export const fact = (term, value) => h("div", {}, h("dt", {}, term), h("dd", {}, value));

/** Returns the job's elements. `actions` has `reuse`, `cancel`, `delete` and `explain`, and may have `open`. */
export function resultsOf(job, actions) {
  if (job.status === "running") return [running(job, actions)];
  if (job.status === "failed") return [failed(job, actions)];
  return job.outputs.map((output) => completed(job, output, actions));
}

/** Holds the place of a job that has not been sent yet. */
export function placeholderOf(task, label) {
  const frame = h("div.frame", {}, h("div.blank"), h("span.badge", {}, label));
  return h(`figure.result.${task}`, {}, frame, h("figcaption", {}, h("p.hint", {}, "Runs next")));
}

function running(job, actions) {
  const { canvas, bar, text } = progressOf(job);
  return figure(job, canvas, [bar, text], [openButton(job, actions), button("Cancel", () => actions.cancel(job))]);
}

function failed(job, actions) {
  const reason = h("p", {}, actions.explain(attributed(job.error, job.record.settings).message));
  const failure = h("div.failure", {}, h("strong", {}, `This ${job.record.task} failed`), reason);
  return figure(job, failure, [expiryOf(job)], [reuseButton(job, null, actions), deleteButton(job, null, actions)]);
}

function completed(job, output, actions) {
  const { task, report, settings, label } = job.record;
  const work = workOf(report);
  const time = seconds(report.inference_time_s);
  const facts = [fact("Seed", output.seed), fact("Time", time), fact(work.unit, work.amount)];
  const warnings = report.warnings.map((warning) => h("p.warning", {}, actions.explain(warning)));
  // The label tells apart the two files of a comparison, which have one seed.
  const words = `impasto ${output.seed} ${label ?? ""}`.toLowerCase().replaceAll("'", "").match(/[\p{L}\d]+/gu);
  const buttons = [
    h("a.button", { href: output.url, download: `${words.join("-")}.${output.format}` }, "Download"),
    reuseButton(job, output, actions),
    openButton(job, actions),
    deleteButton(job, output, actions),
  ];
  const media = mediaOf(task, output, settings.prompt || "The output");
  return figure(job, media, [h("dl.facts", {}, facts), ...warnings, expiryOf(job)], buttons);
}

function figure({ status, record: { task, label, settings } }, content, details, buttons) {
  const words = h("p.words", { title: settings.prompt }, settings.prompt);
  return h(
    `figure.result.${task}.${status}`,
    {},
    h("div.frame", {}, content, label && h("span.badge", {}, label)),
    h("figcaption", {}, words, details, h("div.actions", {}, buttons)),
  );
}

function expiryOf({ expiresAt }) {
  if (!expiresAt) return null;
  const date = new Date(1000 * expiresAt);
  return h("p.hint.expiry", {}, "Expires ", h("time", { datetime: date.toISOString() }, DATE.format(date)));
}

const openButton = (job, { open }) => open && button("Open", () => open(job), { title: "Show it large" });
const deleteButton = (job, output, actions) => button("Delete", () => actions.delete(job, output));
const reuseButton = (job, output, { reuse }) =>
  button("Reuse", () => reuse(job.settingsFor(output)), { title: "Put these settings in the form" });
