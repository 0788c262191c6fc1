// The panel for diffusion models: a form, a viewer for one job, and a gallery.

import { button, fill, h } from "../dom.js";
import { addShortcuts } from "../gestures.js";
import { bodyOf } from "./body.js";
import { taskOf } from "./card.js";
import { compare, finishComparison } from "./compare.js";
import { Draft } from "./draft.js";
import { Form } from "./form.js";
import { Gallery } from "./gallery.js";
import { cancelled } from "./jobs.js";
import { Library } from "./library.js";
import { Viewer } from "./viewer.js";
import { labelOf, listOf } from "./words.js";

export const title = "Generate";
export const suits = (card) => "fields" in card;
export const mount = (card) => new Studio(card).handle;

class Studio {
  #ready = null; // until the page has said
  #isBusy = false;
  #job = null; // the one that Cancel stops
  #isCancelled = false; // Cancel was pressed during this run, so it starts no further job

  constructor(card) {
    const notice = h("p.warning.storage", { role: "status" });
    const tell = (sentence) => fill(notice, sentence);
    const actions = {
      reuse: (settings) => this.#reuse(settings),
      cancel: (job) => this.#cancel(job),
      delete: (job, output) => this.#delete(job, output),
      explain: (message) => this.form.explain(message),
    };
    this.draft = new Draft(card.id, tell);
    this.form = this.#formFor(card);
    this.library = new Library(card, tell, (job) => [this.gallery, this.viewer].forEach((view) => view.update(job)));
    this.viewer = new Viewer(this.library, actions);
    this.gallery = new Gallery(this.library, { ...actions, open: (job) => this.#open(job) });

    this.message = h("p.message", { role: "status" });
    this.starters = [h("button.primary", {}, "Generate"), button("Compare", () => this.#start(compare))];
    this.cancel = button("Cancel", () => this.#cancel(this.#job), { hidden: true, class: "stop" });
    const submit = () => this.#start((settings, method, run) => run(settings, method));
    const onsubmit = (event) => {
      event.preventDefault();
      submit();
    };
    const controls = h("div.controls", {}, h("div.actions", {}, this.starters, this.cancel), this.message);
    const work = h("div.work", {}, notice, this.viewer.element, this.gallery.element);
    const element = h("div.studio", {}, h("form", { onsubmit }, this.form.element, controls), work);
    addShortcuts(element, { submit, cancel: () => this.#cancel(this.#job) });
    this.handle = { element, setReady: (ready) => this.#setReady(ready), update: (card) => this.#update(card) };
    this.draftRestored = this.draft.restore(this.form).then((lost) => this.#sayLost(lost));
    this.jobsRestored = this.#restoreJobs();
  }

  #formFor(card) {
    return new Form(card, (input) => this.draft.save(this.form, [input]));
  }

  /** Takes a new card of the same model, such as after a LoRA has been added, and keeps what the form holds. */
  async #update(card) {
    await this.draftRestored;
    await this.form.settled;
    const old = this.form;
    this.library.card = card;
    this.form = this.#formFor(card);
    this.#sayLost(this.form.write(old.readAll()));
    old.element.replaceWith(this.form.element);
  }

  /** Shows the latest work again. A run that a reload has interrupted carries on. */
  async #restoreJobs() {
    await this.library.restore();
    await this.#listVideos();
    const { jobs } = this.library;
    if (this.viewer.job || !jobs.length) return;
    const running = jobs.filter(({ status }) => status === "running");
    const { current } = this.library;
    this.viewer.open(current || running[0] || jobs[0]);
    if (current || running.length) this.viewer.scrollIntoView();
    if (!current || this.#isBusy) return;
    this.#busyWith(async () => {
      await (this.#job = current).ended;
      if (current.record.isCompared && !this.library.partnerOf(current)) await finishComparison(current, this.#run);
    });
  }

  async #listVideos() {
    if ((taskOf(this.library.card) ?? "video") === "video") await this.gallery.listVideos();
  }

  #setReady(ready) {
    if (ready && this.#ready === false) {
      if (this.message.classList.contains("error")) this.#say("");
      this.jobsRestored.then(() => this.#listVideos());
    }
    this.#ready = ready;
    this.#refresh();
  }

  /** Runs `work(settings, method, run)` on what the form holds. */
  #start(work) {
    if (this.#isBusy) return;
    if (!this.#ready) return this.#say("The model is not ready yet.", true);
    this.#busyWith(async () => {
      await this.draftRestored;
      await this.form.settled;
      if (work === compare) this.form.accelerate();
      this.form.clearErrors();
      this.draft.save(this.form);
      await work(this.form.read(), this.form.method, this.#run);
    });
  }

  #run = async (settings, method, links) => {
    if (this.#isCancelled) throw cancelled();
    const job = (this.#job = this.library.create(settings, method, links));
    job.addEventListener("change", () => (this.library.current = job), { once: true }); // by when it has its id
    this.viewer.open(job);
    if (!job.record.comparedWith) this.viewer.scrollIntoView();
    await job.run(bodyOf(settings, method, this.form.card));
    return job;
  };

  async #busyWith(work) {
    [this.#isBusy, this.#isCancelled] = [true, false];
    this.#say("");
    this.#refresh();
    try {
      await work();
      this.#say("Done.");
    } catch (error) {
      if (error.code === "cancelled") this.#say(error.message);
      else if (!this.form.showError(error)) this.#say(this.form.explain(error.message), true);
    }
    [this.#isBusy, this.#job, this.library.current] = [false, null, null];
    if (document.activeElement === this.cancel) this.starters[0].focus();
    this.#refresh();
  }

  /** Updates the buttons. They use aria-disabled, since a disabled button would lose the keyboard's focus. */
  #refresh() {
    for (const starter of this.starters) starter.setAttribute("aria-disabled", !this.#ready || this.#isBusy);
    this.cancel.hidden = !this.#isBusy;
  }

  #say(text, failed = false) {
    fill(this.message, text).classList.toggle("error", failed);
    if (failed) this.message.scrollIntoView({ block: "nearest" });
  }

  #sayLost(choices) {
    if (choices.length) this.#say(`The server no longer has ${listOf(choices)}, so the form has been changed.`);
  }

  #cancel(job) {
    if (job === this.#job) this.#isCancelled = true;
    job?.cancel().catch((error) => this.#say(error.message, true));
  }

  #delete(job, output) {
    const count = job.record.task === "video" ? job.outputs.length : 1; // the server deletes a job whole
    const what = count > 1 ? `all ${count} videos of this job` : `this ${job.record.task}`;
    if (output && !confirm(`Delete ${what}? This cannot be undone.`)) return;
    job.delete(output).catch((error) => this.#say(error.message, true));
  }

  #open(job) {
    this.viewer.open(job);
    this.viewer.element.focus({ preventScroll: true });
    this.viewer.scrollIntoView();
  }

  #reuse({ missing = [], isPartial, ...settings }) {
    const lost = this.form.write(settings);
    this.form.showMissing(missing);
    this.draft.save(this.form, Object.keys(this.form.inputs));
    this.form.element.querySelector(".field:not([hidden]) :is(textarea, input)").focus();
    const gaps = [
      missing.length > 0 && `This browser does not have the files for ${listOf(missing.map(labelOf))}.`,
      lost.length > 0 && `The server no longer has ${listOf(lost)}.`,
      isPartial && "The server kept only the prompt, size, length, steps, seed and plan of this video.",
    ].filter(Boolean);
    this.#say([`${gaps.length ? "Not all its" : "Its"} settings are in the form.`, ...gaps].join(" "));
  }
}
