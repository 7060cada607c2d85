"use strict";

for (const header of document.querySelectorAll("th")) {
  header.addEventListener("click", () => {
    const numeric = header.classList.contains("number");
    const sorted = header.getAttribute("aria-sort");
    const descending = sorted ? sorted === "ascending" : numeric;
    for (const other of header.parentElement.children) other.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const body = header.closest("table").tBodies[0];
    const rows = [...body.rows].sort((one, other) => {
      const [a, b] = [one, other].map((row) => row.cells[header.cellIndex]);
      const order = numeric
        ? (a.dataset.value ?? 0) - (b.dataset.value ?? 0)
        : a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      return descending ? -order : order;
    });
    for (const row of rows) body.append(row);
  });
}

for (const search of document.querySelectorAll("input[type=search]")) {
  search.addEventListener("input", () => {
    const section = search.closest(".data");
    const rows = [...section.querySelector("tbody").rows];
    const wanted = search.value.toLowerCase();
    for (const row of rows) {
      const texts = [...row.querySelectorAll("td:not(.number)")].map((cell) => cell.textContent);
      row.hidden = !texts.some((text) => text.toLowerCase().includes(wanted));
    }
    section.querySelector("output").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  });
}

for (const flame of document.querySelectorAll(".flame")) {
  const frames = [...flame.children].map((button) => {
    const [depth, left, width] = ["depth", "left", "width"].map((name) => Number(button.dataset[name]));
    return { button, depth, left, width, right: left + width };
  });
  const overlap = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1e-9;
  const zoom = (target) => {
    for (const frame of frames) {
      const left = Math.max(frame.left, target.left);
      frame.button.hidden = !overlap(frame, target);
      frame.button.style.left = `${(100 * (left - target.left)) / target.width}%`;
      frame.button.style.width = `${(100 * (Math.min(frame.right, target.right) - left)) / target.width}%`;
    }
  };
  for (const frame of frames) {
    frame.button.addEventListener("click", () => zoom(frame));
    // The graph is one stop for Tab, however many frames it has.
    frame.button.addEventListener("focus", () => {
      for (const other of frames) other.button.tabIndex = other === frame ? 0 : -1;
      flame.previousElementSibling.textContent = frame.button.title;
    });
    frame.button.addEventListener("keydown", (event) => {
      const level = (step) => frames.filter((other) => !other.button.hidden && other.depth === frame.depth + step);
      const move = {
        ArrowUp: () => level(-1).find((other) => overlap(other, frame)),
        ArrowDown: () => level(1).find((other) => overlap(other, frame)),
        ArrowLeft: () => level(0).findLast((other) => other.left < frame.left),
        ArrowRight: () => level(0).find((other) => other.left > frame.left),
        Escape: () => zoom(frames[0]),
      }[event.key];
      if (move) {
        event.preventDefault();
        move()?.button.focus();
      }
    });
  }
}

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function showRun(panel, run, texts) {
  panel.replaceChildren();
  add(panel, "h3", texts[run.title]);
  for (const line of run.lines) add(panel, "p", texts[line]);
  if (run.rows.length) {
    const table = add(panel, "table");
    const head = add(add(table, "thead"), "tr");
    for (const column of run.columns) add(head, "th", texts[column]).scope = "col";
    add(head, "th", "self, typical").scope = "col";
    const body = add(table, "tbody");
    run.rows.forEach((cells, place) => {
      const row = add(body, "tr");
      for (const cell of cells) add(row, "td", texts[cell]);
      const bars = add(row, "td");
      for (const width of run.bars[place]) add(bars, "i").style.width = `${width}%`;
    });
  }
  for (const note of run.notes) add(panel, "p", texts[note], "note");
}

for (const section of document.querySelectorAll(".timeline")) {
  const { runs, marks, texts } = JSON.parse(section.querySelector("script").textContent);
  const chart = section.querySelector(".runs");
  const points = runs.map((run, place) => {
    const { label, letter, hue } = marks[run.mark];
    const point = add(chart, "span", letter, letter ? "mark lettered" : "mark");
    point.style.cssText = `left:${run.x}%;bottom:${run.y}%;${hue === null ? "" : `--hue:${hue};--colour:1`}`;
    point.id = `${chart.id}-${place}`;
    point.title = `${label}: ${texts[run.title]}`;
    point.setAttribute("role", "option");
    point.setAttribute("aria-label", point.title);
    return point;
  });
  const places = [...runs.keys()];
  const notable = places.filter((place) => marks[runs[place].mark].letter);
  const least = (among, measure) => among.reduce((best, place) => (measure(place) < measure(best) ? place : best));
  let picked = 0;
  const pick = (place) => {
    if (!runs[place]) return;
    points[picked].removeAttribute("aria-selected");
    picked = place;
    points[place].setAttribute("aria-selected", "true");
    chart.setAttribute("aria-activedescendant", points[place].id);
    showRun(section.querySelector(".picked"), runs[place], texts);
  };
  // An ordinary run's dot is too small to hit, so a click picks the nearest.
  chart.addEventListener("click", (event) => {
    const box = chart.getBoundingClientRect();
    const distance = (place) =>
      Math.hypot(
        box.left + (runs[place].x * box.width) / 100 - event.clientX,
        box.bottom - (runs[place].y * box.height) / 100 - event.clientY,
      );
    pick(event.target === chart ? least(places, distance) : points.indexOf(event.target));
  });
  chart.addEventListener("keydown", (event) => {
    const move = {
      ArrowLeft: () => picked - 1,
      ArrowRight: () => picked + 1,
      ArrowUp: () => notable.findLast((place) => place < picked),
      ArrowDown: () => notable.find((place) => place > picked),
      Home: () => 0,
      End: () => runs.length - 1,
    }[event.key];
    if (move && !event.altKey) {
      event.preventDefault();
      pick(move());
    }
  });
  const later = notable.filter((place) => marks[runs[place].mark].label !== "first_run");
  pick(least(later.length ? later : places, (place) => -runs[place].ns));
}
