// The report's viewers, players and chart captions.

const VIEWS = ["reference", "output", "difference"];
const MAX_AUDIO_DRIFT = 0.25; // seconds

/** Draws the amplified difference of a case's two images, which are lossless. */
async function drawDifference(figure) {
  const canvas = figure.querySelector("canvas.difference");
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const images = [...figure.querySelectorAll("img")];
  await Promise.all(images.map((image) => image.decode()));
  const [first, second] = images.map((image) => {
    context.drawImage(image, 0, 0);
    return context.getImageData(0, 0, canvas.width, canvas.height);
  });
  const gain = Number(figure.dataset.gain);
  const [a, b] = [first.data, second.data];
  for (let i = 0; i < a.length; i++) a[i] = i % 4 === 3 ? 255 : gain * Math.abs(a[i] - b[i]);
  context.putImageData(first, 0, 0);
}

/** Plays a case's video, which holds the three views one above another. Returns a function that shows the current view. */
function setUpVideo(figure, video) {
  const [canvas, play, slider, exact] = [".playback", ".play", "input", ".exact"].map((q) => figure.querySelector(q));
  const sounds = [...figure.querySelectorAll("audio")];
  const [tops, fps] = [JSON.parse(video.dataset.tops), Number(video.dataset.fps)];
  let request;

  function draw() {
    const view = VIEWS.indexOf(figure.dataset.view);
    const { width, height } = canvas;
    canvas.getContext("2d").drawImage(video, 0, tops[view], width, height, 0, 0, width, height);
    sounds.forEach((sound, index) => (sound.muted = index !== view));
  }

  function follow() {
    draw();
    slider.value = Math.floor(video.currentTime * fps);
    for (const sound of sounds) {
      if (sound.seeking || !(video.currentTime < sound.duration - MAX_AUDIO_DRIFT)) continue;
      const lead = sound.currentTime - video.currentTime;
      // A seek can be heard, so the picture makes up a small drift by changing its speed.
      if (Math.abs(lead) > MAX_AUDIO_DRIFT) sound.currentTime = video.currentTime;
      else if (!sound.muted) video.playbackRate = 1 + 2 * lead;
      if (sound.paused) start(sound);
    }
    request = requestAnimationFrame(follow);
  }

  function showExact(shown) {
    canvas.hidden = shown;
    exact.ariaPressed = shown;
  }

  video.loop = true;
  video.onplay = () => {
    for (const other of document.querySelectorAll("video")) if (other !== video) other.pause();
    play.textContent = "Pause";
    showExact(false);
    follow();
  };
  video.onpause = () => {
    cancelAnimationFrame(request);
    play.textContent = "Play";
    for (const sound of sounds) sound.pause();
    draw();
  };
  video.onseeked = video.onloadeddata = draw;
  play.onclick = () => (video.paused ? start(video) : video.pause());
  slider.oninput = () => {
    video.pause();
    video.currentTime = (slider.valueAsNumber + 0.5) / fps;
    showExact(false);
  };
  exact.onclick = () => {
    video.pause();
    slider.value = slider.defaultValue;
    video.currentTime = (slider.valueAsNumber + 0.5) / fps;
    showExact(true);
  };
  return draw;
}

/** Starts a player. A pause that comes before it has started is no error. */
function start(player) {
  player.play().catch((error) => {
    if (error.name !== "AbortError") throw error;
  });
}

function setUpViewer(figure) {
  const [frame, scroller, zoom, video] = [".frame", ".scroller", ".zoom", "video"].map((q) => figure.querySelector(q));
  const buttons = [...figure.querySelectorAll(".views button")];
  const drawVideo = video && setUpVideo(figure, video);
  let difference;

  function show(view) {
    if (view === "difference") difference ??= drawDifference(figure);
    figure.dataset.view = view;
    for (const button of buttons) button.ariaPressed = button.value === view;
    figure.querySelector(".showing").textContent = buttons[VIEWS.indexOf(view)].textContent;
    drawVideo?.();
  }

  for (const button of buttons) button.onclick = () => show(button.value);
  frame.onclick = () => show(figure.dataset.view === "output" ? "reference" : "output");
  frame.onkeydown = (event) => {
    const step = { ArrowLeft: 2, ArrowRight: 1 }[event.key];
    if (!step || figure.classList.contains("zoomed")) return; // the arrows then scroll
    event.preventDefault();
    show(VIEWS[(VIEWS.indexOf(figure.dataset.view) + step) % VIEWS.length]);
  };
  zoom?.addEventListener("click", () => {
    zoom.ariaPressed = figure.classList.toggle("zoomed");
    scroller.scrollTo((frame.offsetWidth - scroller.clientWidth) / 2, (frame.offsetHeight - scroller.clientHeight) / 2);
  });
}

/** Lets an audio player take over from the one that is playing, at the same moment if both are of one case. */
function takeOver({ target }) {
  for (const other of document.querySelectorAll(".sound audio")) {
    if (other === target || other.paused) continue;
    if (other.closest(".case") === target.closest(".case")) target.currentTime = other.currentTime;
    other.pause();
  }
}

document.querySelectorAll(".viewer").forEach(setUpViewer);
for (const player of document.querySelectorAll(".sound audio")) player.onplay = takeOver;
for (const point of document.querySelectorAll(".point")) {
  const caption = point.closest("figure").querySelector("figcaption");
  point.onpointerenter = () => (caption.textContent = point.querySelector("title").textContent);
}
