// Turns the form's settings into a request body. It is JSON, since a multipart form would change a prompt's line ends.

import { ApiError } from "../api.js";
import { MODEL_FIELDS } from "./form.js";

const PREVIEWS = 8;

export async function bodyOf(settings, method) {
  const { task, seed, n, lora, image = [], mask = [] } = settings;
  const body = { ...Object.fromEntries(MODEL_FIELDS.map((name) => [name, settings[name]])), seed, n, lora };
  Object.assign(body, method.body(settings), { diffusers_kwargs: extrasOf(settings.diffusers_kwargs) });
  if (task === "audio") return { ...body, prompt: undefined, input: body.prompt };
  if (settings.previews) body.partial_images = PREVIEWS;
  const images = await Promise.all(image.map((file) => dataUrl(file, "image")));
  if (images.length) Object.assign(body, task === "video" ? { input_reference: images[0] } : { image: images });
  if (mask.length) body.mask = await dataUrl(mask[0], "mask");
  return body;
}

function extrasOf(text) {
  try {
    return text?.trim() ? JSON.parse(text) : undefined;
  } catch (error) {
    throw new ApiError({ message: `is not JSON (${error.message}); correct it`, param: "diffusers_kwargs" });
  }
}

function dataUrl(file, param) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new ApiError({ message: `${file.name} cannot be read; choose it again`, param }));
    reader.readAsDataURL(file);
  });
}
