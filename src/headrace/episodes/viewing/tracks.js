// The views of cameras and of text. A view is {element, show(step)}.
"use strict";

const byId = id => document.getElementById(id);
const count = number => number.toLocaleString("en");
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const isIndex = name => /^\[[\d,]*\]$/.test(name);
const jpegUrl = base64 => `data:image/jpeg;base64,${base64}`;

// Strings among the children become text, and never markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// How many of the rising `steps` are at or before `step`.
function countUpTo(steps, step) {
  let low = 0, high = steps.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (steps[middle] <= step) low = middle + 1; else high = middle;
  }
  return low;
}

// A narrow line breaks between the parts of a path.
const pathOf = track =>
  make("code", "", ...track.path.split(/(?=[./])/).flatMap(part => [part, make("wbr")]));
const notesOf = track => track.notes.map(note => make("p", "note", note));

function cameraView(track) {
  const image = make("img"), message = make("p", "error"), from = make("span", "from");
  const screen = make("div", "screen", image, message);
  const caption = make("figcaption", "", pathOf(track), from);
  const element = make("figure", track.size ? "" : "unreadable", screen, caption);
  const [height, width] = track.size ?? [1, 4];
  element.style.setProperty("--ratio", Math.min(4, Math.max(0.5, width / height)));
  element.classList.toggle("blank", Boolean(track.isBlank));
  image.alt = track.path;
  image.decoding = "sync";
  if (track.range) caption.append(make("span", track.isFalseColour ? "key" : "", track.range));
  caption.append(...track.notes.map(note => make("span", "", note)));
  let current = -1;
  return {
    element,
    show(step) {
      if (track.stride > 1) setText(from, `step ${count(step - step % track.stride)}`);
      const place = countUpTo(track.steps, step) - 1, frame = track.frames[place];
      if (place === current) return;
      current = place;
      image.hidden = Boolean(frame.error);
      message.hidden = !frame.error;
      if (frame.error) message.textContent = frame.error; else image.src = jpegUrl(frame);
    },
  };
}

function textAt(track, step) {
  if (track.kind !== "text") return track.message ?? "";
  const place = countUpTo(track.steps, step) - 1, from = track.steps[place];
  return track.texts[place] + (track.isPartial && from !== step ? ` (at step ${count(from)})` : "");
}

// A row of the table of values: text, an error, or numbers that never change.
function valueView(track) {
  const value = make("span", track.kind === "error" ? "error" : "");
  const cell = make("div", "", value, ...notesOf(track));
  if (track.kind === "plot") {
    const numbers = Array.from(numbersOf(track.values, track), (each, dimension) => {
      const name = track.names[dimension];
      return (isIndex(name) ? "" : `${name}: `) + formatted(each, track);
    });
    value.append(numbers.join(", "), make("small", "", " at every step"));
  }
  return {
    element: make("div", "value", pathOf(track), cell),
    show(step) {
      if (track.kind !== "plot") setText(value, textAt(track, step));
    },
  };
}
