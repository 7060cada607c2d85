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
    const section = search.closest("section");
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
