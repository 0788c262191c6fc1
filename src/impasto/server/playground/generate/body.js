// Turns the form's settings into a request body, and the request that the server has kept of a video into settings.

import { ApiError } from "../api.js";
import { allDefaultsOf, takesSeveral, typeOf } from "./card.js";
import { ACCELERATION_FIELDS, methodIn } from "./methods.js";
import { numberIn, objectIn, scalesIn, textOf } from "./values.js";
import { argumentOf } from "./words.js";

const PREVIEWS = 8;
const READERS = {
  text: (text) => text,
  boolean: (text) => text === "true",
  scales: scalesIn,
  number: (text) => numberIn(text),
};
// The card's names for inputs that have several.
const INPUT_NAMES = {
  image_reference: "input_reference",
  video_reference: "video",
  audio_reference: "audio",
  mask_image: "mask",
};
// These fields of a kept request have no bearing on its output.
const DELIVERY = ["model", "partial_images", "priority", "user", "safety_identifier", "webhook_url"];

/** The body is JSON, since a multipart form would change a prompt's line ends. */
export async function bodyOf(settings, method, card) {
  const body = { model: card.id };
  for (const [name, usual] of Object.entries({ ...allDefaultsOf(card), n: 1 })) {
    if (settings[name]) body[name] = READERS[typeOf(name, usual)](settings[name], name);
  }
  body.seed = settings.seed?.trim() || undefined; // as text, since a number would round its 63 bits
  body.lora = (settings.lora ?? []).map((lora) => ({ ...lora, scale: numberIn(lora.scale) }));
  if (settings.previews) body.partial_images = PREVIEWS;

  const extras = objectIn(settings.diffusers_kwargs, "diffusers_kwargs");
  for (const name of Object.keys(card.media).filter((name) => settings[name]?.length)) {
    const urls = await Promise.all(settings[name].map(dataUrl));
    const value = takesSeveral(card, name) ? urls : urls[0];
    if (argumentOf(name)) extras[argumentOf(name)] = value;
    else body[name === "image" && settings.task === "video" ? "input_reference" : name] = value;
  }
  if (Object.keys(extras).length) body.diffusers_kwargs = extras;
  Object.assign(body, method.body(settings));

  const other = objectIn(settings.other, "other");
  const twice = Object.keys(other).find((name) => body[name] !== undefined);
  if (twice) throw new ApiError({ message: `the form already sets ${twice}; drop it here`, param: "other" });
  return { ...body, ...other, ...(settings.task === "audio" && { prompt: undefined, input: body.prompt ?? "" }) };
}

function dataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new ApiError({ message: `${file.name} cannot be read; choose it again` }));
    reader.readAsDataURL(file);
  });
}

/**
 * Returns the settings of a video that this browser has no record of. `missing` names the inputs that had files, which
 * the server does not keep. `isPartial` marks a job from a server version that kept only a few settings.
 */
export function settingsOf(video, card) {
  const request = video.request ?? factsOf(video);
  const { size, seconds, num_outputs_per_prompt: count, lora = [], diffusers_kwargs, ...rest } = request;
  if (size && size !== "auto") [rest.width, rest.height] = size.split("x");
  if (seconds) rest.num_frames ??= video.num_frames;
  if (count) rest.n = count;
  const offered = { ...allDefaultsOf(card), seed: null, n: null };
  const [settings, other] = [{ task: "video", prompt: "", ...methodIn(rest, card) }, {}];
  for (const [name, value] of Object.entries(rest)) {
    if (name in offered && (name !== "scheduler" || card.schedulers.includes(value))) settings[name] = textOf(value);
    else if (![...DELIVERY, ...ACCELERATION_FIELDS].includes(name)) other[name] = value;
  }
  // A blank field is not sent, but an empty negative prompt can turn CFG on.
  if (rest.negative_prompt === "") other.negative_prompt = "";
  return {
    ...settings,
    lora: lora.map((each) => ({ ...each, scale: textOf(each.scale) })),
    diffusers_kwargs: textOf(diffusers_kwargs),
    other: textOf(other),
    missing: (video.request_files ?? []).map((name) => inputNamed(name, card)),
    isPartial: !video.request,
  };
}

function factsOf({ prompt, size, num_frames, fps, num_inference_steps, seed, quality }) {
  return { prompt, size, num_frames, fps, num_inference_steps, seed, quality };
}

function inputNamed(name, card) {
  const known = INPUT_NAMES[name] ?? name.replace(/^(diffusers_kwargs)\.(.+)/, "$1[$2]");
  const candidates = known === "input_reference" ? [known, "image", "video"] : []; // it takes a video too
  return candidates.find((each) => each in card.media) ?? known;
}
