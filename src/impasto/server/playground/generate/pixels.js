// Reads and compares the pixels of images.

/** Returns an image file's pixels as ImageData. */
export async function pixelsOf(blob) {
  const bitmap = await createImageBitmap(blob, { colorSpaceConversion: "none" });
  const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
  context.drawImage(bitmap, 0, 0);
  return context.getImageData(0, 0, bitmap.width, bitmap.height);
}

/** Returns the PSNR of two image files over 8-bit RGB, as `impasto tune` measures it. It is Infinity for equal ones. */
export async function psnr(first, second) {
  const [{ data: a }, { data: b }] = await Promise.all([pixelsOf(first), pixelsOf(second)]);
  let squares = 0;
  for (let i = 0; i < a.length; i++) if (i % 4 < 3) squares += (a[i] - b[i]) ** 2;
  return 10 * Math.log10((255 ** 2 * 0.75 * a.length) / squares);
}
