// Shows or plays one output.

import { h } from "../dom.js";

const SMALL = 256; // up to this width, an image is enlarged as crisp pixels
const BARS = 96;

export function imageOf(src, alt) {
  return h("img", { src, alt, onload: ({ target }) => target.classList.toggle("small", target.naturalWidth <= SMALL) });
}

export function mediaOf(task, { url, poster }, name) {
  if (task === "image") return imageOf(url, name);
  const player = { src: url, controls: true, "aria-label": name };
  if (task === "video") return h("video", { ...player, poster, loop: true, playsinline: true, preload: "none" });
  return h("div.clip", {}, waveform(url), h("audio", { ...player, preload: "metadata" }));
}

/** It is drawn once it comes into view, since a gallery may hold hundreds of clips. */
function waveform(url) {
  const element = h("div.waveform", { "aria-hidden": "true" });
  new IntersectionObserver((entries, observer) => {
    if (!entries.some((entry) => entry.isIntersecting)) return;
    observer.disconnect();
    draw(element, url);
  }).observe(element);
  return element;
}

function draw(element, url) {
  peaksOf(url).then(
    (peaks) => {
      const top = Math.max(...peaks) || 1;
      for (const peak of peaks) element.appendChild(h("i")).style.height = `${(100 * peak) / top}%`;
    },
    () => element.remove(), // the player may still manage a file that Web Audio cannot decode
  );
}

async function peaksOf(url) {
  const audio = await new OfflineAudioContext(1, 1, 16_000).decodeAudioData(await (await fetch(url)).arrayBuffer());
  const peaks = new Float32Array(BARS);
  audio.getChannelData(0).forEach((sample, index) => {
    const bar = Math.floor((index * BARS) / audio.length);
    peaks[bar] = Math.max(peaks[bar], Math.abs(sample));
  });
  return peaks;
}
