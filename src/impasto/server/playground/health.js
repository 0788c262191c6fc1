// The state of the server and of each model, as /health gives it, and in the user's words.

import { address } from "./api.js";

// `accepts` is whether a model in that state takes requests. `tone` is the colour of its dot.
const STATES = {
  ok: { label: "Ready", tone: "good", accepts: true },
  on_demand: {
    label: "On demand",
    tone: "idle",
    accepts: true,
    text: "This model is swapped out, to leave room for others. It takes requests, and the first one waits while it loads.",
  },
  swapping_in: { label: "Loading", accepts: true, text: "This model is being swapped in. Requests wait until it is ready." },
  loading: { label: "Warming up", text: "The model is loading. This page carries on as soon as it is warm." },
  restarting: { label: "Restarting", text: "The model's process stopped, and is starting again. Stored jobs will finish." },
  stuck: { label: "Stuck", text: "The model's process makes no progress. If it does not recover, the server restarts it." },
  draining: { label: "Stopping", text: "The server is finishing its jobs, and takes no new ones." },
  asleep: { label: "Asleep", tone: "idle", text: "The model is asleep, with its weights off the device." },
  storage_failed: {
    label: "No storage",
    tone: "bad",
    text: "The server cannot use its state folder, and takes no new jobs until it can.",
  },
  unreachable: { label: "Unreachable", tone: "bad", text: "The server does not answer. This page keeps trying." },
};

/** Returns the body of /health, with the status "unreachable" if there is none. */
export async function readHealth() {
  const reply = fetch(address("/health"), { signal: AbortSignal.timeout(10_000) });
  const health = await reply.then((reply) => reply.json()).catch(() => null);
  return typeof health?.status === "string" ? health : { status: "unreachable" }; // a proxy may answer in its place
}

/** Returns a model's entry of STATES, with its `name`. Only a fault of the storage is common to all models. */
export function stateOf(health, model) {
  const { status, residency = "resident" } = (health.status !== "storage_failed" && health.models?.[model]) || health;
  let name = status === "degraded" ? "ok" : status;
  if (name === "ok" && residency !== "resident") name = residency === "swapping_in" ? residency : "on_demand";
  return { name, label: name, tone: "warn", accepts: false, ...STATES[name] };
}
