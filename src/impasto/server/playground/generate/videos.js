// Videos are jobs that the server keeps, so they outlive this page and are followed by polling.

import { address, ApiError, call, json, pause } from "../api.js";

const POLL_MS = 300;
const content = (video, query) => address(`/v1/videos/${video.id}/content?${query}`);

export async function makeVideo(body, watcher, signal) {
  // The POST is never aborted, as only its answer names the job to delete.
  return followVideo(await json("/v1/videos", { body }), watcher, signal);
}

export async function followVideo(video, watcher, signal) {
  const path = `/v1/videos/${video.id}`;
  let previews = 0;
  while (video.status !== "completed") {
    if (video.error) throw new ApiError(video.error);
    if (video.status === "in_progress") watcher.progress({ ...video, fraction: video.progress / 100 });
    if (video.previews > previews) watcher.preview(content(video, `variant=preview&at=${video.previews}`));
    previews = video.previews;
    await pause(POLL_MS);
    if (signal.aborted) {
      await call(path, { method: "DELETE" }).catch((error) => {
        throw new ApiError({ message: `The video was not cancelled. ${error.message}`, code: "not_cancelled" });
      });
      throw signal.reason;
    }
    video = await json(path).catch((error) => {
      if (error.code === "not_found") throw error;
      return video; // the job survives a restart of the server
    });
  }
  return outputsOf(video);
}

/** The server lists only some of a video's settings, and names its acceleration only if that was by quality. */
export function outputsOf(video) {
  const { prompt, num_frames, fps, num_inference_steps, quality } = video;
  const [width, height] = video.size.split("x");
  const [method, label] = { auto: [], exact: ["exact", "Exact"] }[quality] ?? [`plan:${quality}`, `Plan: ${quality}`];
  return video.outputs.map(({ seed }, index) => ({
    task: "video",
    url: content(video, `index=${index}`),
    poster: content(video, `variant=thumbnail&index=${index}`),
    format: "mp4",
    seed,
    label,
    report: video,
    settings: { prompt, width, height, num_frames, fps, num_inference_steps, seed, method },
  }));
}

export const storedVideos = (after) => json(`/v1/videos?limit=24${after ? `&after=${after}` : ""}`);
