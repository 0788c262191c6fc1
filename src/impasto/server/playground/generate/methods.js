// The acceleration methods that this server offers, and Exact, which skips no work.

import { ApiError } from "../api.js";
import { numberIn, objectIn, textOf } from "./values.js";

export const ACCELERATION_FIELDS = ["quality", "speedup", "cache_dit_params", "accelerators"];
export const EXACT = {
  id: "exact",
  label: "Exact",
  hint: "Every step is computed.",
  body: () => ({ quality: "exact" }),
};

/** Each has `body(settings)`, its part of a request. `steps` is the count that a plan was fitted for. */
export function methodsOf(card) {
  const standard = {
    id: "auto",
    label: "Server's default",
    hint: "As the server was started.",
    steps: card.default_plan?.steps,
    body: () => ({}),
  };
  const speedup = {
    id: "speedup",
    label: "Speedup",
    hint: "Computes one step in N; forecasts the rest.",
    setting: "speedup",
    body: ({ speedup }) => ({ speedup: numberIn(speedup) ?? "" }),
  };
  const cache = {
    id: "cache",
    label: "Block cache",
    hint: "Skips a transformer's middle blocks while little changes.",
    setting: "threshold",
    body: ({ threshold }) => ({ cache_dit_params: { residual_diff_threshold: numberIn(threshold) } }),
  };
  const custom = {
    id: "custom",
    label: "Custom",
    hint: "Any acceleration that the API takes.",
    setting: "custom",
    body: ({ custom }) => accelerationIn(custom),
  };
  const first = card.accelerated_by_default ? [standard] : [];
  return [...first, EXACT, ...card.plans.map(planMethod), speedup, ...(card.takes_block_cache ? [cache] : []), custom];
}

/** Any other field would override the form's own, and would apply to only one half of a comparison. */
function accelerationIn(text) {
  const fields = objectIn(text, "custom");
  const other = Object.keys(fields).find((name) => !ACCELERATION_FIELDS.includes(name));
  if (!other) return fields;
  throw new ApiError({ message: `${other}: is not an acceleration field; set it elsewhere in the form`, param: "custom" });
}

function planMethod({ name, exact, steps, score }) {
  const tuned = score ? ` Tuning measured ${score.speed.toFixed(1)}× at ${score.mean_psnr.toFixed(1)} dB.` : "";
  const hint = exact ? EXACT.hint : `Fitted for ${steps} steps.${tuned}`;
  return { id: `plan:${name}`, label: `Plan: ${name}`, hint, exact, steps, body: () => ({ quality: name }) };
}

export const isExact = (method) => method === EXACT || method.exact;

/** Returns the method's name on a result. */
export const badgeOf = ({ setting, label }, { speedup }) => (setting === "speedup" ? `${label} ${speedup}` : label);

/** Returns the settings that select the acceleration of a request which the server has kept. */
export function methodIn(request, card) {
  const given = ACCELERATION_FIELDS.filter((name) => request[name] != null && request[name] !== "auto");
  const { quality, speedup, cache_dit_params: cache } = request;
  const only = given.length === 1 && given[0];
  if (!given.length) return { method: card.accelerated_by_default ? "auto" : EXACT.id };
  if (only === "quality" && quality === EXACT.id) return { method: EXACT.id };
  if (only === "quality" && card.plans.some(({ name }) => name === quality)) return { method: `plan:${quality}` };
  if (only === "speedup") return { method: "speedup", speedup: textOf(speedup) };
  if (only === "cache_dit_params" && Object.keys(cache).every((key) => key === "residual_diff_threshold")) {
    return { method: "cache", threshold: textOf(cache.residual_diff_threshold) };
  }
  return { method: "custom", custom: textOf(Object.fromEntries(given.map((name) => [name, request[name]]))) };
}
