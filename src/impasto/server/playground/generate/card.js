// What a model's card says about its inputs and its settings.

const TASKS = { picture: "image", video: "video", "video with sound": "video", sound: "audio" };

/** Returns "image", "video" or "audio". It is undefined for a pipeline that does not say what it makes. */
export const taskOf = (card) => TASKS[card.output];

/** Returns the settings that the model takes with these input files, each with its default. */
export function defaultsOf(card, inputs) {
  const tables = Object.entries(card.input_fields).filter(([name]) => inputs.includes(name));
  const defaults = tables.length ? Object.assign({}, ...tables.map(([, fields]) => fields)) : { ...card.fields };
  if (card.schedulers.length) defaults.scheduler = null;
  if (card.takes_flow_shift) defaults.flow_shift = null;
  if (!inputs.includes("ip_adapter_image")) delete defaults.ip_adapter_scale;
  return defaults;
}

/** Returns every setting that the model takes with any of its inputs. */
export const allDefaultsOf = (card) => ({ ...defaultsOf(card, Object.keys(card.media)), ...card.fields });

/** Says whether an input takes a list of files. A pipeline with a strength starts from one image. */
export function takesSeveral(card, name) {
  if (name === "image") return !("strength" in (card.edit_fields ?? {}));
  return /^(control|ip_adapter)_image$|(images|references|conditions|videos)\]$/.test(name);
}

/** Says how a setting's text is read: as "text", a "boolean", "scales" or a "number". */
export function typeOf(name, usual) {
  if (/prompt(_\d)?$|^scheduler$/.test(name) || typeof usual === "string") return "text";
  if (typeof usual === "boolean") return "boolean";
  return ["controlnet_conditioning_scale", "ip_adapter_scale"].includes(name) ? "scales" : "number";
}
