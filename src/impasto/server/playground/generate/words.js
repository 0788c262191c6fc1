// The page's names for request fields, and the server's messages in those words.

const LABELS = {
  prompt: "Prompt",
  input: "Prompt",
  num_frames: "Frames",
  fps: "Frames a second",
  audio_length: "Seconds",
  num_inference_steps: "Steps",
  guidance_scale: "Guidance",
  guidance_scale_2: "Second guidance",
  true_cfg_scale: "True CFG scale",
  max_sequence_length: "Prompt tokens",
  use_tiny_decoder: "Tiny decoder",
  n: "Outputs",
  image: "Input image",
  image_path: "Input image",
  input_reference: "Input image",
  last_image: "Last frame",
  video: "Input video",
  audio: "Input audio",
  controlnet_conditioning_scale: "Control scale",
  controlnet_path: "ControlNets",
  ip_adapter_path: "IP-Adapters",
  lora: "LoRAs",
  lora_path: "LoRAs",
  quality: "Acceleration",
  cache_dit_params: "Block cache",
  residual_diff_threshold: "Threshold",
  diffusers_kwargs: "Other pipeline arguments",
};

export const JSON_FIELDS = ["other", "custom", "diffusers_kwargs"];

const PHRASES = [
  [/ \(\w*(?:Error|Exception): .*\)(?=;|$)/, ""], // a library's own words, which the server's log keeps
  [/\b\w+Pipeline\b/g, "this model"],
  [/should be a valid integer[^;]*/, "must be a whole number"],
  [/should be a (?:valid|finite) number[^;]*/, "must be a number"],
  [/should be a valid dictionary[^;]*/, "must be a JSON object"],
  [/should be greater than or equal to/, "must be at least"],
  [/should be less than or equal to/, "must be at most"],
  [/, not '([^']*)'$/, ", not $1"],
  [/^is required by this model.*/, "this model needs it"],
  [/has (\d+) images?, and (\w+) has (\d+)/, "needs as many images as the server has $2, which is $3, not $1"],
  [/fitted for num_inference_steps (\d+)/, "fitted for $1 steps"],
  [/^is not /, "this is not "],
  [/^(?=(?:is|was|has|needs|cannot|holds|takes|applies) )/, "this "],
  [/\bdrop (it|one)\b/g, "clear $1"],
  [/`/g, ""],
];

/** Returns NAME for the card's `diffusers_kwargs[NAME]`, and undefined for a field of the request itself. */
export const argumentOf = (name) => name.match(/^diffusers_kwargs\[(.+)\]$/)?.[1];

/** The server may not know which pipeline argument was at fault. If the only one was a file, this names it. */
export function attributed(error, settings) {
  const uploaded = Object.keys(settings).filter((name) => argumentOf(name) && settings[name].length);
  if (error.param !== "diffusers_kwargs" || settings.diffusers_kwargs?.trim() || uploaded.length !== 1) return error;
  const message = error.message.replace(/^diffusers_kwargs: (?=the model cannot)/, `$&${argumentOf(uploaded[0])}: `);
  return { ...error, message };
}

/** A field that the page has never heard of gets a label from its name. */
export function labelOf(name) {
  const key = argumentOf(name) ?? name;
  return LABELS[key] ?? capital(key.replaceAll("_", " ").replace("ip adapter", "IP-Adapter"));
}

/**
 * Turns an error or a warning into sentences that call the form's fields by their labels.
 * `names` are those fields. `place` is the one that the text will stand beside, which then needs no mention.
 */
export function inPlainWords(message, names, place) {
  const isKnown = (word) => word in LABELS || names.some((name) => word === (argumentOf(name) ?? name));
  const innermost = message.replace(/^diffusers_kwargs: (?=\S+: )/, "");
  let [, subject, text] = innermost.match(/^(?:([\w.]+)(?:\[\d+\])*: )?(.*)/s);
  if (place) text = text.replace(/^(?:\[\d+\]\.)?(?:scale|residual_diff_threshold): |^\[\d+\]: /, "");
  for (const [pattern, words] of PHRASES) text = text.replace(pattern, words);
  text = text.replace(/\b[a-z]+(?:_[a-z0-9]+)+\b/g, (word) => (isKnown(word) ? labelOf(word) : word));
  const sentences = text.split("; ").map((part) => (/^\w+_/.test(part) ? part : capital(part)));
  return leadOf(subject, place) + sentences.join(". ").replace(/(?<![.?])$/, ".");
}

/** Says what a message is about, unless its place says so. A JSON field holds several things, each under a key. */
function leadOf(subject, place) {
  if (!subject || subject === place) return "";
  if (JSON_FIELDS.includes(place)) return `${subject}: `;
  return place ? "" : `${labelOf(subject)}: `;
}

export const listOf = (words) => new Intl.ListFormat("en").format(words);

const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
