// A job is one request and its outputs. It fires "progress" while it runs, and "change" when its status changes.

import { ApiError, events } from "../api.js";
import { newId } from "../storage.js";

export class Job extends EventTarget {
  status = "running"; // then "completed", "failed", or "gone" once it has been cancelled, refused or deleted
  progress = null; // the latest of {fraction, step, steps, outputs}, or {waiting} with words for the user
  preview = null; // a URL
  outputs = []; // each has a seed, a format and a url
  error = null;

  /**
   * `record` is what the browser keeps: the id, task, created, settings, label and report. In a comparison, the
   * accelerated job has `isCompared`, and the exact one has `comparedWith`, which is the other's id, and `psnr`.
   */
  constructor(record) {
    super();
    this.record = record;
  }

  /** Returns the settings that make one of the outputs again, alone, or else the whole job. */
  settingsFor(output) {
    return output ? { ...this.record.settings, seed: output.seed, n: "" } : this.record.settings;
  }

  advance(changes) {
    Object.assign(this, changes).dispatchEvent(new Event("progress"));
  }

  change(changes) {
    Object.assign(this, changes).dispatchEvent(new Event("change"));
  }
}

export const cancelled = () => new ApiError({ message: "Cancelled.", code: "cancelled" });

/** An image or audio job. It runs in a stream, so it ends with the page, and the browser keeps its outputs. */
export class StreamedJob extends Job {
  #control = new AbortController();

  static restore(record) {
    const job = new StreamedJob(record);
    return Object.assign(job, { status: "completed", outputs: record.outputs.map(withUrl) });
  }

  /** `body` is a promise of the request's body. */
  async run(body) {
    const warn = (event) => event.preventDefault();
    this.record.id = newId();
    addEventListener("beforeunload", warn);
    try {
      this.record.outputs = await this.#stream(await body);
      this.change({ status: "completed", outputs: this.record.outputs.map(withUrl) });
    } catch (error) {
      this.change({ status: "gone" });
      throw this.#control.signal.aborted ? cancelled() : error;
    } finally {
      removeEventListener("beforeunload", warn);
    }
  }

  async cancel() {
    this.#control.abort();
  }

  async delete(output) {
    URL.revokeObjectURL(output.url);
    this.record.outputs = this.record.outputs.filter(({ blob }) => blob !== output.blob);
    const outputs = this.outputs.filter((other) => other !== output);
    this.change({ outputs, status: outputs.length ? "completed" : "gone" });
  }

  async #stream(body) {
    const { task } = this.record;
    const path = task === "audio" ? "/v1/audio/generate" : body.image ? "/v1/images/edits" : "/v1/images/generations";
    const outputs = [];
    for await (const event of events(path, { ...body, stream: true, progress: true }, this.#control.signal)) {
      const { b64_json: data, ...report } = event;
      const format = event.output_format ?? event.response_format;
      const kind = event.type.split(".").pop();
      if (kind === "progress") this.advance({ progress: event });
      if (kind === "partial_image") this.advance({ preview: `data:image/${format};base64,${data}` });
      if (kind === "completed") {
        outputs.push({ blob: blobOf(data, `${task}/${format}`), format, seed: event.seed });
        this.record.report = report;
      }
    }
    if (!outputs.length) throw new ApiError({ message: "The server hung up before the job was done." });
    return outputs;
  }
}

const withUrl = (output) => ({ ...output, url: URL.createObjectURL(output.blob) });

function blobOf(base64, type) {
  return new Blob([Uint8Array.from(atob(base64), (character) => character.charCodeAt(0))], { type });
}
