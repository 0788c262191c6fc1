// The acceleration methods that this server offers, and Exact, which skips no work.

export const EXACT = { id: "exact", label: "Exact", hint: "Every step is computed.", body: () => ({ quality: "exact" }) };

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
    body: ({ speedup }) => ({ speedup: speedup ?? "" }),
  };
  const cache = {
    id: "cache",
    label: "Block cache",
    hint: "Skips a transformer's middle blocks while little changes.",
    setting: "threshold",
    body: ({ threshold }) => ({ cache_dit_params: { residual_diff_threshold: threshold } }),
  };
  const first = card.accelerated_by_default ? [standard] : [];
  return [...first, EXACT, ...card.plans.map(planMethod), speedup, ...(card.takes_block_cache ? [cache] : [])];
}

function planMethod({ name, exact, steps, score }) {
  const tuned = score ? ` Tuning measured ${score.speed.toFixed(1)}× at ${score.mean_psnr.toFixed(1)} dB.` : "";
  const hint = exact ? EXACT.hint : `Fitted for ${steps} steps.${tuned}`;
  return { id: `plan:${name}`, label: `Plan: ${name}`, hint, exact, steps, body: () => ({ quality: name }) };
}

export const isExact = (method) => method === EXACT || method.exact;
