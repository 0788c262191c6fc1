// PSNR over 8-bit RGB, as `impasto tune` measures it.

/** Returns decibels, or Infinity if the images at the two URLs are the same. */
export async function psnr(first, second) {
  const [a, b] = await Promise.all([pixelsOf(first), pixelsOf(second)]);
  let squares = 0;
  for (let i = 0; i < a.length; i++) if (i % 4 < 3) squares += (a[i] - b[i]) ** 2;
  return 10 * Math.log10((255 ** 2 * 0.75 * a.length) / squares);
}

async function pixelsOf(url) {
  const bitmap = await createImageBitmap(await (await fetch(url)).blob(), { colorSpaceConversion: "none" });
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, bitmap.width, bitmap.height).data;
}
