// Masks. The API repaints what is transparent, as OpenAI's does, so a mask that was painted white on a transparent
// layer would be read the wrong way round. The page therefore sends only opaque black and white, and shows that.

import { fill, h } from "../dom.js";
import { pixelsOf } from "./pixels.js";

const HALF = 128; // pipelines round a mask at this level
const TINT = [255, 0, 140, 150];

/** A GIF may be a mask for each frame of a video. */
export const isStill = (file) => file.type.startsWith("image/") && file.type !== "image/gif";

/** Returns a PNG that is white where the image is to be repainted, and black elsewhere. */
export async function toMask(file, inverted = false) {
  const pixels = await pixelsOf(file).catch(() => {
    throw new Error(`This browser cannot read ${file.name} as an image. Save the mask as a PNG.`);
  });
  const { data } = pixels;
  const isClear = (i) => data[i + 3] < HALF;
  const isMarked = marksByTransparency(data) ? isClear : (i) => !isClear(i) && grayAt(data, i) >= HALF;
  for (let i = 0; i < data.length; i += 4) {
    data[i] = data[i + 1] = data[i + 2] = isMarked(i) === inverted ? 0 : 255;
    data[i + 3] = 255;
  }
  const canvas = new OffscreenCanvas(pixels.width, pixels.height);
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return new File([await canvas.convertToBlob()], file.name, { type: "image/png" });
}

/** Tells an image with a hole erased in it from white paint, which may lie on black or on a transparent layer. */
function marksByTransparency(data) {
  let [clear, white, black] = [0, 0, 0];
  for (let i = 0; i < data.length; i += 4) {
    if (data[i + 3] < HALF) clear++;
    else if (grayAt(data, i) > 223) white++;
    else if (grayAt(data, i) < 32) black++;
  }
  const isPaint = white > 0 && white + black >= 0.95 * (data.length / 4 - clear);
  return clear > 0 && !isPaint;
}

const grayAt = (data, i) => 0.299 * data[i] + 0.587 * data[i + 1] + 0.114 * data[i + 2];

/** Shows a mask from `toMask` as a tint over `underlay`, which is an image or a video element. */
export function maskView(mask, underlay) {
  const canvas = h("canvas", { role: "img", "aria-label": "The area that will be repainted" });
  const caption = h("figcaption.hint");
  pixelsOf(mask).then((pixels) => {
    const { data, width, height } = pixels;
    let marked = 0;
    for (let i = 0; i < data.length; i += 4) {
      if (data[i] < HALF) data[i + 3] = 0;
      else {
        data.set(TINT, i);
        marked++;
      }
    }
    Object.assign(canvas, { width, height }).getContext("2d").putImageData(pixels, 0, 0);
    const share = Math.max(1, Math.round((100 * marked) / (width * height)));
    fill(caption, marked ? `The pink area (${share}%) will be repainted.` : "This mask marks nothing to repaint.");
  });
  return h("figure.mask", {}, h("div", {}, underlay, canvas), caption);
}
