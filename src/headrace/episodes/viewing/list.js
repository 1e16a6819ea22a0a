// Lists the episodes, and opens the first.

const index = JSON.parse(byId("index").textContent);
const recordingAt = place => byId(`episode-${place}`);

function rowView(row, place) {
  const thumbnail = make(row.thumbnail ? "img" : "span", "thumbnail");
  if (row.thumbnail) Object.assign(thumbnail, {src: jpegUrl(row.thumbnail), alt: ""});
  const facts = make("small", "", row.error ? "" : ` ${counted(row.length, "step")}`);
  const words = make("span", "", make("b", "", `#${row.number}`), facts);
  if (row.error || row.hasErrors) {
    words.append(make("small", "error", row.error ? " unreadable" : " has errors"));
  } else if (!recordingAt(place)) {
    facts.append(" · listed only");
  }
  words.append(make("span", "task", row.task ?? ""));
  const button = make("button", recordingAt(place) ? "row" : "row off", thumbnail, words);
  button.title = row.task ?? "";
  button.onclick = () => openRow(place);
  return button;
}

function openRow(place) {
  const {number, error} = index.rows[place];
  [...byId("rows").children].forEach((row, n) => row.setAttribute("aria-current", n === place));
  if (recordingAt(place)) load(JSON.parse(recordingAt(place).textContent), number);
  else if (error) showMessage(`Episode ${number} cannot be read. ${error}`);
  else showMessage(`This page has no room to play episode ${number}. ` +
    `Run headrace view with --episodes ${number}.`);
}

byId("summary").textContent = index.summary;
byId("page-notes").append(...index.notes.map(note => make("p", "", note)));
byId("search").oninput = event => {
  const wanted = event.target.value.trim().toLowerCase();
  index.rows.forEach((row, place) => {
    const matches = String(row.number) === wanted || (row.task ?? "").toLowerCase().includes(wanted);
    byId("rows").children[place].hidden = !matches;
  });
};

if (index.rows === null) {
  document.querySelector("header").hidden = true;
  load(JSON.parse(recordingAt(0).textContent), null);
} else if (!index.rows.length) {
  showMessage("There are no episodes.");
} else {
  byId("list").hidden = false;
  document.querySelector("main").classList.add("with-list");
  byId("rows").append(...index.rows.map(rowView));
  // Part of a download may have no video, so it opens an episode that has a picture.
  const isWorthOpening = (row, place) => row.thumbnail && recordingAt(place);
  const place = Math.max(0, index.rows.findIndex(isWorthOpening));
  openRow(place);
  byId("rows").scrollTop = byId("rows").children[place].offsetTop;
}
