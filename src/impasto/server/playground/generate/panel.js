// The panel for diffusion models: a form, a viewer for the latest run, and a gallery.

import { address } from "../api.js";
import { button, fill, h } from "../dom.js";
import { compare } from "./compare.js";
import { Form } from "./form.js";
import { Gallery } from "./gallery.js";
import { runJob } from "./jobs.js";
import { progressOf } from "./progress.js";
import { resultOf } from "./result.js";

export const title = "Generate";
export const suits = (card) => "fields" in card;
export const mount = (card) => new Studio(card).handle;

class Studio {
  #ready = false;
  #control = null; // aborts the run in progress

  constructor(card) {
    this.form = new Form(card);
    this.actions = { reuse: (output) => this.#reuse(output) };
    this.gallery = new Gallery({ ...this.actions, open: (output) => this.#open(output) });
    this.viewer = h("section.viewer", { "aria-label": "Output" }, welcome(card));
    this.message = h("p.message", { role: "status" });
    this.starters = [h("button.primary", {}, "Generate"), button("Compare", () => this.#start(compare))];
    this.cancel = button("Cancel", () => this.#control?.abort(), { hidden: true, class: "stop" });
    const onsubmit = (event) => {
      event.preventDefault();
      this.#start(generate);
    };
    const controls = h("div.controls", {}, h("div.actions", {}, this.starters, this.cancel), this.message);
    const form = h("form", { onsubmit }, this.form.element, controls);
    const onkeydown = ({ key, ctrlKey, metaKey }) => {
      if (key === "Enter" && (ctrlKey || metaKey)) form.requestSubmit();
      if (key === "Escape") this.#control?.abort();
    };
    this.handle = {
      element: h("div.studio", { onkeydown }, form, h("div.work", {}, this.viewer, this.gallery.element)),
      setReady: (ready) => {
        this.#ready = ready;
        this.#refresh();
      },
    };
    if (this.form.task === "video" || !card.output) this.gallery.loadVideos();
  }

  show(...elements) {
    fill(this.viewer, elements);
  }

  keep(outputs) {
    this.gallery.add(outputs);
  }

  async #start(work) {
    if (!this.#ready || this.#control) return;
    const before = [...this.viewer.children];
    const { signal } = (this.#control = new AbortController());
    if (work === compare) this.form.accelerate();
    this.form.clearErrors();
    this.#say("");
    this.#refresh();
    try {
      const done = work(this.form.read(), this.form.method, this, signal);
      this.viewer.scrollIntoView({ block: "nearest" });
      await done;
      this.#say("Done.");
    } catch (error) {
      this.show(...before);
      if (signal.aborted && error.code !== "not_cancelled") this.#say("Cancelled.");
      else if (!this.form.showError(error)) this.#say(error.message, true);
    }
    this.#control = null;
    if (document.activeElement === this.cancel) this.starters[0].focus();
    this.#refresh();
  }

  /** Updates the buttons. They use aria-disabled, since a disabled button would lose the keyboard's focus. */
  #refresh() {
    for (const starter of this.starters) starter.setAttribute("aria-disabled", !this.#ready || Boolean(this.#control));
    this.cancel.hidden = !this.#control;
  }

  #say(text, failed = false) {
    fill(this.message, text).classList.toggle("error", failed);
    if (failed) this.message.scrollIntoView({ block: "nearest" });
  }

  #reuse({ settings }) {
    this.form.write(settings);
    this.form.fields.prompt.control.focus();
    this.#say("Its settings are in the form.");
  }

  #open(output) {
    if (this.#control) return this.#say("A job is on show; wait for it, or cancel it.");
    this.show(h("div.outputs", {}, resultOf(output, this.actions)));
    this.viewer.scrollIntoView({ block: "nearest" });
  }
}

async function generate(settings, method, studio, signal) {
  const watcher = progressOf(settings.task, method.label);
  studio.show(h("div.outputs", {}, watcher.element));
  const outputs = await runJob(settings, method, watcher, signal);
  studio.show(h("div.outputs", {}, outputs.map((output) => resultOf(output, studio.actions))));
  studio.keep(outputs);
}

function welcome({ output }) {
  return h(
    "div.welcome",
    {},
    h("img", { src: address("/playground/icon.svg"), alt: "" }),
    h("h2", {}, output ? `This model makes ${output.replace("picture", "images").replace("sound", "audio")}` : "Nothing is made yet"),
    h("p", {}, "Generate runs it once. Compare runs it exact and accelerated, from the same seed, and times both."),
    h("p.keys", {}, h("kbd", {}, "Ctrl"), " ", h("kbd", {}, "Enter"), " generates, and ", h("kbd", {}, "Esc"), " cancels."),
  );
}
