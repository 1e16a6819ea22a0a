// The view of a column of numbers. Its lines are drawn once, and only the cursor moves.

const bytesOf = base64 => Uint8Array.from(atob(base64), char => char.charCodeAt(0));
const numbersOf = (base64, track) =>
  new (track.itemBytes === 4 ? Float32Array : Float64Array)(bytesOf(base64).buffer);

// Each hue is a golden angle from the last, which keeps neighbours apart however many there are.
const colourOf = dimension =>
  `hsl(${(215 + dimension * 137.5) % 360} 68% ${[54, 50, 38][dimension % 3]}%)`;

function formatted(value, track) {
  if (track.isBool) return String(value !== 0);
  if (!Number.isFinite(value) || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  if (size < 1e-3 || size >= 1e15) return value.toExponential(3);
  return value.toFixed(size < 100 ? 4 : 3);
}

function tickOf(value) {
  const size = Math.abs(value);
  if (size >= 1e5 || (size > 0 && size < 0.01)) return value.toExponential(1);
  return String(size >= 100 ? Math.round(value) : Number(value.toPrecision(3)));
}

function plotView(track, episode, seek) {
  const width = track.names.length, values = numbersOf(track.values, track);
  const data = {
    width,
    rows: values.length / width,
    least: track.least ? numbersOf(track.least, track) : values,
    greatest: track.greatest ? numbersOf(track.greatest, track) : values,
    flaws: track.flaws ? bytesOf(track.flaws) : [],
  };
  const canvas = make("canvas"), cursor = make("div", "cursor"), from = make("small", "from");
  const top = make("small"), bottom = make("small");
  const area = make("div", "area", canvas, cursor);
  const chart = make("div", "chart", make("div", "axis", top, bottom), area);
  const readouts = track.names.map(() => make("b"));
  const title = make("div", "heading", pathOf(track), from);
  const element = make("section", width > 1 ? "plot" : "plot narrow", title, chart);
  const brief = value => track.isBool ? formatted(value, track) : tickOf(value);
  let alone = null;

  function draw() {
    const dimensions = alone === null ? [...track.names.keys()] : [alone];
    const [low, high] = drawLines(canvas, data, dimensions, track, episode);
    top.textContent = low <= high ? brief(high) : "none";
    bottom.textContent = low < high ? brief(low) : "";
  }

  const entries = track.names.map((name, dimension) => {
    const entry = make("button", "", make("i"), make("span", "", name), readouts[dimension]);
    entry.title = name;
    entry.style.setProperty("--colour", colourOf(dimension));
    entry.onclick = () => {
      alone = alone === dimension ? null : dimension;
      entries.forEach((each, n) => each.classList.toggle("off", alone !== null && n !== alone));
      draw();
    };
    return entry;
  });
  if (width > 1) {
    const legend = make("div", "legend", ...entries);
    const longest = Math.max(...track.names.map(name => name.length));
    legend.style.setProperty("--name", `${Math.min(longest, 24)}ch`);
    element.append(legend);
  } else {
    const name = isIndex(track.names[0]) ? "" : `${track.names[0]} `;
    title.append(make("span", "", name, readouts[0]));
  }
  element.append(...notesOf(track));

  area.onpointerdown = area.onpointermove = event => {
    if (event.type === "pointermove" && !(event.buttons & 1)) return;
    const box = area.getBoundingClientRect();
    seek(Math.round((event.clientX - box.left) / box.width * (episode.length - 1)));
  };
  return {
    element,
    draw,
    show(step) {
      const row = Math.floor(step / track.stride);
      cursor.style.left = `${100 * step / Math.max(1, episode.length - 1)}%`;
      if (track.stride > 1) setText(from, `values at step ${count(row * track.stride)}`);
      readouts.forEach((each, n) => setText(each, formatted(values[row * width + n], track)));
    },
  };
}

function rangeOf({width, least, greatest}, dimensions) {
  let low = Infinity, high = -Infinity;
  for (const dimension of dimensions) {
    for (let at = dimension; at < least.length; at += width) {
      if (!Number.isFinite(least[at])) continue;
      low = Math.min(low, least[at]);
      high = Math.max(high, greatest[at]);
    }
  }
  return [low, high];
}

// Returns the least and the greatest value that it drew.
function drawLines(canvas, data, dimensions, track, episode) {
  const across = canvas.clientWidth, down = canvas.clientHeight, margin = 4;
  canvas.width = across * devicePixelRatio;
  canvas.height = down * devicePixelRatio;
  const pen = canvas.getContext("2d"), style = getComputedStyle(canvas);
  pen.scale(devicePixelRatio, devicePixelRatio);
  const [low, high] = rangeOf(data, dimensions);
  const xOf = step => step / Math.max(1, episode.length - 1) * across;
  // Halves, as the difference of two large values could overflow.
  const shareOf = value => low < high ? (high / 2 - value / 2) / (high / 2 - low / 2) : 0.5;
  const yOf = value => margin + shareOf(value) * (down - 2 * margin);

  pen.fillStyle = style.getPropertyValue("--line");
  if (low < 0 && high > 0) pen.fillRect(0, yOf(0), across, 1);
  pen.fillStyle = style.getPropertyValue("--amber");
  for (const seam of episode.seams) pen.fillRect(xOf(seam - 0.5) - 0.5, 0, 1, down);

  // Rows that share a pixel become one upright stroke, or a long episode would take seconds.
  const together = Math.max(1, Math.floor(data.rows / canvas.width));
  pen.lineWidth = 1.4;
  pen.lineJoin = pen.lineCap = "round";
  for (const dimension of dimensions) {
    pen.strokeStyle = colourOf(dimension);
    pen.beginPath();
    let isDown = false;
    for (let row = 0; row < data.rows; row += together) {
      const part = numbers => numbers.subarray(row * data.width, (row + together) * data.width);
      const some = {width: data.width, least: part(data.least), greatest: part(data.greatest)};
      const [least, greatest] = rangeOf(some, [dimension]), x = xOf(row * track.stride);
      if (least <= greatest) {
        if (!isDown) pen.moveTo(x - 0.5, yOf(least));
        pen.lineTo(x, yOf(least));
        if (greatest > least) pen.lineTo(x, yOf(greatest));
      }
      isDown = least <= greatest;
    }
    pen.stroke();
  }
  pen.fillStyle = style.getPropertyValue("--red");
  data.flaws.forEach((isFlawed, row) => {
    if (isFlawed) pen.fillRect(xOf(row * track.stride) - 1.5, down - 8, 3, 8);
  });
  return [low, high];
}
