// Videos are jobs that the server keeps, so they outlive this page and are followed by polling.

import { address, ApiError, call, json, pause } from "../api.js";
import { cancelled, Job } from "./jobs.js";

const POLL_MS = 300;
const SLOW_POLL_MS = 2000; // for the videos of other clients, of which many may be waiting
const PAGE = 24;

export function storedVideos(model, after) {
  return json(`/v1/videos?${new URLSearchParams({ model, limit: PAGE, ...(after && { after }) })}`);
}

export class VideoJob extends Job {
  isOwn = true; // whether this browser started it
  accepted = null; // settles once the server has answered the request
  expiresAt = null;
  #previews = 0;
  #isDeleted = false;

  /** Returns the job for a video in the server's list. Its `ended` settles as `run` would. */
  static restore(record, video, isOwn) {
    const job = Object.assign(new VideoJob(record), { isOwn });
    job.#take(video);
    job.ended = job.#follow();
    job.ended.catch(() => {}); // its tile shows how it ended, even if nothing waits for it
    return job;
  }

  /** `body` is a promise of the request's body. The POST is never aborted, as only its answer names the job. */
  async run(body) {
    try {
      const video = await (this.accepted = body.then((body) => json("/v1/videos", { body })));
      this.record.id = video.id;
      this.change({});
      this.#take(video);
    } catch (error) {
      this.change({ status: "gone" });
      throw error;
    }
    await this.#follow();
  }

  /** Polls until the video has ended, and throws unless it was completed. */
  async #follow() {
    while (this.status === "running") {
      await pause(this.isOwn ? POLL_MS : SLOW_POLL_MS);
      if (this.#isDeleted) break;
      try {
        this.#take(await json(this.#path));
      } catch (error) {
        if (error.code === "not_found") this.change({ status: "gone" });
        else this.advance({ progress: { waiting: "Waiting for the server, which keeps the job" } });
      }
    }
    if (this.#isDeleted) throw cancelled();
    if (this.status === "gone") throw new ApiError({ message: "The video was deleted on the server." });
    if (this.error) throw new ApiError(this.error);
  }

  async cancel() {
    await this.accepted?.catch(() => {});
    if (this.status === "running") await this.#delete("was not cancelled, and may still be running");
  }

  delete() {
    return this.#delete("was not deleted");
  }

  async #delete(failure) {
    await call(this.#path, { method: "DELETE" }).catch((error) => {
      if (error.code !== "not_found") throw new ApiError({ message: `The video ${failure}. ${error.message}` });
    });
    this.#isDeleted = true;
    this.change({ status: "gone" });
  }

  get #path() {
    return `/v1/videos/${this.record.id}`;
  }

  /** Brings the job up to date with the server's account of it. */
  #take(video) {
    if (this.status !== "running") return; // it was cancelled while the answer was on its way
    const content = (query) => address(`${this.#path}/content?${query}`);
    this.expiresAt = video.expires_at;
    if (video.status === "failed") return this.change({ status: "failed", error: video.error });
    if (video.status === "completed") {
      this.record.report = video;
      const outputs = video.outputs.map(({ seed }, index) => ({
        seed,
        format: "mp4",
        url: content(`index=${index}`),
        poster: content(`variant=thumbnail&index=${index}`),
      }));
      return this.change({ status: "completed", outputs });
    }
    if (video.previews > this.#previews) this.preview = content(`variant=preview&at=${video.previews}`);
    this.#previews = video.previews;
    const { status, step, steps, progress } = video;
    this.advance({ progress: status === "queued" ? null : { step, steps, fraction: progress / 100 } });
  }
}
