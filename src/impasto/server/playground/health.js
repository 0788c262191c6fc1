// Polls the server's state, shows it in the header, and passes it to the panels.

import { address, call, pause } from "./api.js";
import { button, fill, h } from "./dom.js";

const STATES = {
  ok: ["Ready"],
  loading: ["Warming up", "The model is loading. This page carries on as soon as it is warm."],
  restarting: ["Restarting", "The model's process stopped, and is starting again. Accepted videos will finish."],
  stuck: ["Stuck", "The model's process makes no progress. If it does not recover, the server restarts it."],
  draining: ["Stopping", "The server is finishing its jobs, and takes no new ones."],
  storage_failed: ["No storage", "The server cannot use its state folder, and takes no new jobs until it can."],
  asleep: ["Asleep", "The server is asleep, with the model's weights off the device."],
  unreachable: ["Unreachable", "The server does not answer. This page keeps trying."],
};

/** Calls `onChange(state)` with each new state. If that fails, it is called again at the next poll. */
export async function watchHealth(onChange) {
  let known;
  while (true) {
    const state = await poll();
    if (state !== known) {
      show(state);
      try {
        await onChange(state);
        known = state;
      } catch (error) {
        notify(error.message);
      }
    }
    await pause(state === "ok" ? 2000 : 1000);
  }
}

async function poll() {
  try {
    const { status } = await (await fetch(address("/health"), { signal: AbortSignal.timeout(10_000) })).json();
    return status in STATES ? status : "unreachable";
  } catch {
    return "unreachable";
  }
}

function show(state) {
  const [label, text] = STATES[state];
  fill(document.querySelector("#state"), label).dataset.state = state;
  notify(text, state === "asleep");
}

function notify(text, asleep = false) {
  const wake = () => call("/wake_up", { method: "POST" }).catch((error) => notify(error.message, true));
  fill(document.querySelector("#notice"), text && h("p", {}, text), asleep && button("Wake it", wake));
}
