// Images and videos are jobs that the server stores, so they outlive this page and are followed by polling.

import { address, ApiError, call, json, pause } from "../api.js";
import { warnOnLeaving } from "../storage.js";
import { cancelled, Job } from "./jobs.js";

const ROUTES = { image: "/v1/images/jobs", video: "/v1/videos" };
const POLL_MS = 300;
const SLOW_POLL_MS = 2000; // for the videos of other clients, of which many may be waiting
const HOUR_MS = 3_600_000;
const PAGE = 24;

export function storedVideos(model, after) {
  return json(`${ROUTES.video}?${new URLSearchParams({ model, limit: PAGE, ...(after && { after }) })}`);
}

/** A subclass has `complete(reply)`, which returns the changes that a completed job's reply brings. */
class StoredJob extends Job {
  accepted = null; // settles once the server has answered the request
  #previews = 0;
  #cancels = []; // a promise for each attempt to cancel it

  /** `body` is a promise of the request's body. The POST is never aborted, as only its answer names the job. */
  async run(body) {
    this.accepted = warnOnLeaving(body.then((body) => json(ROUTES[this.record.task], { body })));
    try {
      this.record.id = (await this.accepted).id;
    } catch (error) {
      await this.change({ status: "gone" });
      throw error;
    }
    await this.change({});
    await this.#follow();
  }

  /** Takes up a job that began before this page was loaded. Afterwards, `ended` settles as `run` would. */
  async resume(reply) {
    await this.#update(reply);
    this.ended = this.#follow();
    this.ended.catch(() => {}); // its tile shows how it ended, even if nothing waits for it
  }

  cancel() {
    this.#cancels.push(this.#cancel());
    return this.#cancels.at(-1);
  }

  async #cancel() {
    await this.accepted?.catch(() => {});
    if (this.status !== "running") return;
    await this.deleteOnServer("was not cancelled, and may still be running");
    await this.discard();
  }

  async deleteOnServer(failure = "was not deleted") {
    await call(this.#path, { method: "DELETE" }).catch((error) => {
      if (error.code !== "not_found") throw new ApiError({ message: `The ${this.record.task} ${failure}. ${error.message}` });
    });
  }

  /** Returns the path of one of the job's files. */
  content(query) {
    return `/v1/${this.record.task}s/${this.record.id}/content?${query}`;
  }

  get #path() {
    return `${ROUTES[this.record.task]}/${this.record.id}`;
  }

  /** Polls until the job has ended, and throws unless it was completed. */
  async #follow() {
    while (this.status === "running") {
      await pause(this.isOwn ? POLL_MS : SLOW_POLL_MS);
      if (this.status === "running") await this.#update();
    }
    await Promise.allSettled(this.#cancels); // a poll may find the job gone, or ended, before the DELETE is answered
    if (this.isDiscarded) throw cancelled();
    if (this.status === "gone") throw new ApiError({ message: `The ${this.record.task} was deleted on the server.` });
    this.#awaitExpiry();
    if (this.error) throw new ApiError(this.error);
  }

  /** Asks the server when the job is due to expire, and ever less often after that, as the two clocks may differ. */
  async #awaitExpiry() {
    while (this.expiresAt && this.status !== "gone") {
      await pause(Math.min(Math.abs(1000 * this.expiresAt - Date.now()) + SLOW_POLL_MS, HOUR_MS));
      if (this.status !== "gone") await this.#update();
    }
  }

  /** Brings the job up to date with the server's account of it, which it asks for unless given `reply`. */
  async #update(reply) {
    try {
      await this.#take(reply ?? (await json(this.#path)));
    } catch (error) {
      if (error.code === "not_found") await this.change({ status: "gone" });
      else this.advance({ progress: { waiting: "Waiting for the server, which keeps the job" } });
    }
  }

  async #take(reply) {
    if (this.status !== "running") return; // it may have been cancelled while the answer was on its way
    const { status, error, expires_at: expiresAt, previews, step, steps, progress } = reply;
    if (status === "failed") return this.change({ status, error, expiresAt });
    if (status === "completed") {
      const changes = await this.complete(reply);
      this.record.report = reply;
      return this.status === "running" && this.change({ status, ...changes });
    }
    if (previews > this.#previews) this.preview = address(this.content(`variant=preview&at=${previews}`));
    this.#previews = previews;
    const outputs = Number(this.record.settings.n) || 1;
    this.advance({ progress: status === "queued" ? null : { step, steps, outputs, fraction: progress / 100 } });
  }
}

/** A video stays on the server, until it expires. */
export class VideoJob extends StoredJob {
  complete({ outputs, expires_at: expiresAt }) {
    const outputOf = ({ seed }, index) => ({
      seed,
      format: "mp4",
      url: address(this.content(`index=${index}`)),
      poster: address(this.content(`variant=thumbnail&index=${index}`)),
    });
    return { outputs: outputs.map(outputOf), expiresAt };
  }

  async delete() {
    await this.deleteOnServer();
    await this.discard();
  }
}

/** Images are copied into the browser, so they outlast the server's job. */
export class ImageJob extends StoredJob {
  async complete({ outputs, output_format: format }) {
    const copy = async ({ seed }, index) => ({ seed, format, blob: await (await call(this.content(`index=${index}`))).blob() });
    return this.keep(await Promise.all(outputs.map(copy)));
  }

  async delete(output) {
    await this.deleteOnServer();
    await super.delete(output);
  }
}
