// Runs one job, calling `watcher.progress` and `watcher.preview`. Its outputs are {task, url, seed, report}.

import { ApiError, events } from "../api.js";
import { bodyOf } from "./body.js";
import { makeVideo } from "./videos.js";

export async function runJob(settings, method, watcher, signal) {
  const { task } = settings;
  const body = await bodyOf(settings, method);
  const outputs = await (task === "video" ? makeVideo(body, watcher, signal) : stream(task, body, watcher, signal));
  return outputs.map((output) => ({
    ...output,
    label: method.setting === "speedup" ? `${method.label} ${settings.speedup}` : method.label,
    settings: { ...settings, method: method.id, seed: output.seed, n: undefined }, // these reproduce this one output
  }));
}

async function stream(task, body, watcher, signal) {
  const path = task === "audio" ? "/v1/audio/generate" : body.image ? "/v1/images/edits" : "/v1/images/generations";
  const outputs = [];
  for await (const event of events(path, { ...body, stream: true, progress: true }, signal)) {
    const { b64_json: data, ...report } = event;
    const format = event.output_format ?? event.response_format;
    const kind = event.type.split(".").pop();
    if (kind === "progress") watcher.progress(event);
    if (kind === "partial_image") watcher.preview(`data:image/${format};base64,${data}`);
    if (kind === "completed") {
      outputs.push({ task, url: blobUrl(data, `${task}/${format}`), format, seed: event.seed, report });
    }
  }
  if (!outputs.length) throw new ApiError({ message: "The server hung up before the job was done." });
  return outputs;
}

function blobUrl(base64, type) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return URL.createObjectURL(new Blob([bytes], { type }));
}
