// Holds the current step, and keeps every view at it.

const player = {episode: null, views: [], step: 0, timer: null};
const TICK_MILLISECONDS = 16;

function positionAt(step) {
  const {length, fps} = player.episode;
  return `step ${count(step)} / ${count(length - 1)} · ${(step / fps).toFixed(2)} s`;
}

function showStep(wanted) {
  const {length, task} = player.episode;
  const step = player.step = Math.max(0, Math.min(length - 1, wanted));
  byId("slider").value = step;
  setText(byId("position"), positionAt(step));
  setText(byId("task"), textAt(task, step));
  for (const view of player.views) view.show(step);
}

function pause() {
  clearInterval(player.timer);
  player.timer = null;
  byId("play").textContent = "Play";
}

// The clock decides the step, so a slow machine skips frames and keeps the pace.
function play() {
  const {length, fps} = player.episode;
  if (player.step === length - 1) showStep(0);
  let exact = player.step, before = performance.now();
  byId("play").textContent = "Pause";
  player.timer = setInterval(() => {
    const now = performance.now();
    exact += (now - before) / 1000 * fps * byId("speed").value;
    before = now;
    if (Math.floor(exact) !== player.step) showStep(Math.floor(exact));
    if (player.step === length - 1) pause();
  }, TICK_MILLISECONDS);
}

const toggle = () => player.timer === null ? play() : pause();

function seek(step) {
  pause();
  showStep(step);
}

function drawPlots() {
  for (const view of player.views) view.draw?.();
}

function showMessage(text) {
  pause();
  Object.assign(player, {episode: null, views: []});
  for (const id of ["cameras", "plots", "values", "notes", "seams"]) byId(id).replaceChildren();
  for (const id of ["stage", "values", "keys"]) byId(id).hidden = true;
  byId("message").hidden = !text;
  byId("message").textContent = text;
}

function thinningNote(episode, number) {
  const strideOf = kind => Math.max(1, ...episode.tracks
    .filter(track => track.kind === kind && !track.isConstant).map(track => track.stride));
  const parts = ["To keep the page small, some steps are left out."];
  if (strideOf("camera") > 1) parts.push(`Cameras show 1 frame in ${count(strideOf("camera"))}.`);
  if (strideOf("plot") > 1) {
    parts.push(`Values are those of 1 step in ${count(strideOf("plot"))}, and lines span all.`);
  }
  const alone = byId("rows").children.length < 2 ? ""
    : `run headrace view with --episodes ${number}, or `;
  return `${parts.join(" ")} To see more, ${alone}show a slice: episode[a:b].show("part.html").`;
}

// `number` is null where the page has no list.
function load(episode, number) {
  const name = number === null ? "This episode" : `Episode ${number}`;
  showMessage(episode.length ? "" : `${name} has no steps.`);
  if (!episode.length) return;
  player.episode = episode;
  const add = (id, view) => {
    byId(id).append(view.element);
    byId(id).hidden = false;
    player.views.push(view);
  };
  // Vectors are the states and actions, and scalars are mostly bookkeeping.
  const rank = track => Number(track.kind === "plot" ? track.names.length === 1 : !!track.isBlank);
  for (const track of [...episode.tracks].sort((a, b) => rank(a) - rank(b))) {
    if (track.kind === "camera") add("cameras", cameraView(track));
    else if (track.kind !== "plot" || track.isConstant) add("values", valueView(track));
    else add("plots", plotView(track, episode, seek));
  }
  for (const seam of episode.seams) {
    const mark = make("i");
    mark.style.left = `${100 * (seam - 0.5) / (episode.length - 1)}%`;
    byId("seams").append(mark);
  }
  const rate = `${Number(episode.fps.toPrecision(4))} fps`;
  byId("facts").textContent = [
    ...number === null ? [] : [name],
    counted(episode.length, "step"),
    episode.hasFps ? rate : `${rate} assumed, as meta has no fps`,
    ...episode.seams.length ? [`${counted(episode.seams.length, "seam")}, in amber`] : [],
  ].join(" · ");
  const notes = [...episode.isThinned ? [thinningNote(episode, number)] : [], ...episode.notes];
  byId("notes").append(...notes.map(note => make("p", "", note)));
  byId("slider").max = episode.length - 1;
  byId("stage").hidden = byId("keys").hidden = false;
  // At its widest, or the slider would move under the pointer as the numbers grow.
  const position = byId("position");
  position.style.minWidth = "";
  position.textContent = positionAt(episode.length - 1);
  position.style.minWidth = `${position.offsetWidth + 1}px`;
  showStep(0);
  drawPlots();
}

byId("play").onclick = toggle;
byId("slider").oninput = event => seek(Number(event.target.value));
addEventListener("resize", drawPlots);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);
addEventListener("keydown", event => {
  const isTyping = ["search", "speed"].includes(event.target.id);
  if (!player.episode || isTyping || event.ctrlKey || event.metaKey || event.altKey) return;
  const jump = event.shiftKey ? 10 : 1;
  const action = {
    " ": toggle,
    ArrowLeft: () => seek(player.step - jump),
    ArrowRight: () => seek(player.step + jump),
    Home: () => seek(0),
    End: () => seek(Infinity),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  action();
});
// Firefox clicks the focused button when the space bar comes up, whatever keydown has prevented.
addEventListener("keyup", event => {
  if (event.key === " " && player.episode && event.target.matches("button")) event.preventDefault();
});
