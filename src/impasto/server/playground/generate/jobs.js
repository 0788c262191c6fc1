// A job is one request and its outputs. It fires "progress" while it runs, and "change" when its status changes.

import { ApiError, events } from "../api.js";
import { newId, warnOnLeaving } from "../storage.js";

export class Job extends EventTarget {
  status = "running"; // then "completed", "failed", or "gone" once it has been cancelled, refused, deleted or has expired
  progress = null; // the latest of {fraction, step, steps, outputs}, or {waiting} with words for the user
  preview = null; // a URL
  outputs = []; // each has a seed, a format and a url
  error = null;
  expiresAt = null;
  isOwn = true; // whether this browser started it
  isDiscarded = false; // whether the user has cancelled or deleted it
  deletedSeeds = []; // of the outputs that the user has deleted
  save = async () => {}; // brings the browser's copy up to date. The library sets it

  /**
   * `record` is what the browser keeps: the id, task, created, settings, label and report. In a comparison, the
   * accelerated job has `isCompared`, and the exact one has `comparedWith`, which is the other's id.
   */
  constructor(record) {
    super();
    this.record = record;
  }

  /** Returns the settings that make one of the outputs again, alone, or else the whole job. */
  settingsFor(output) {
    return output ? { ...this.record.settings, seed: output.seed, n: "" } : this.record.settings;
  }

  /** Puts outputs that have a `blob` in the record. Returns the changes that show them. */
  keep(outputs) {
    this.record.outputs = outputs;
    return { status: "completed", outputs: outputs.map((output) => ({ ...output, url: URL.createObjectURL(output.blob) })) };
  }

  /** Deletes one of the outputs that the browser keeps. The job goes with the last one. */
  async delete(output) {
    this.outputs = this.outputs.filter((other) => other !== output);
    this.record.outputs &&= this.record.outputs.filter(({ blob }) => blob !== output.blob);
    if (output) this.deletedSeeds.push(output.seed);
    await (this.outputs.length ? this.change({}) : this.discard());
    if (output) URL.revokeObjectURL(output.url);
  }

  discard() {
    return this.change({ status: "gone", isDiscarded: true });
  }

  advance(changes) {
    Object.assign(this, changes).dispatchEvent(new Event("progress"));
  }

  /** Stores a change before it is shown, so that a reload never undoes what the user has seen. */
  async change(changes) {
    await Object.assign(this, changes).save();
    this.dispatchEvent(new Event("change"));
  }
}

export const cancelled = () => new ApiError({ message: "Cancelled.", code: "cancelled" });

/** The server stores no audio jobs. One runs in a stream, so it ends with the page. */
export class AudioJob extends Job {
  #control = new AbortController();

  /** `body` is a promise of the request's body. */
  async run(body) {
    this.record.id = newId();
    try {
      await this.change(this.keep(await warnOnLeaving(body.then((body) => this.#stream(body)))));
    } catch (error) {
      await this.change({ status: "gone" });
      throw this.#control.signal.aborted ? cancelled() : error;
    }
  }

  async cancel() {
    this.#control.abort();
  }

  async #stream(body) {
    for await (const event of events("/v1/audio/generate", { ...body, stream: true, progress: true }, this.#control.signal)) {
      const { b64_json: data, ...report } = event;
      if (event.type.endsWith(".progress")) this.advance({ progress: event });
      if (!event.type.endsWith(".completed")) continue;
      this.record.report = report;
      return [{ blob: blobOf(data, `audio/${event.response_format}`), format: event.response_format, seed: event.seed }];
    }
    throw new ApiError({ message: "The server hung up before the job was done." });
  }
}

function blobOf(base64, type) {
  return new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))], { type });
}
