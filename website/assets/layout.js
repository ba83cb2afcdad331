// Marks what extra.css cannot select by itself.

const LONGEST_NAME = 40; // the characters that fit on a phone's line
const tables = [...document.querySelectorAll(".md-typeset table")];

for (const code of document.querySelectorAll(".md-typeset :not(pre) > code")) {
  if (code.textContent.length <= LONGEST_NAME && !code.textContent.includes(" ")) code.classList.add("name");
}

for (const table of tables) {
  for (const cell of table.querySelectorAll("td")) {
    const column = table.tHead?.rows[0].cells[cell.cellIndex]?.textContent;
    if (column) cell.dataset.column = column;
  }
}

// A wide table first gets the room of the table of contents. If that is not enough, or on a phone, it is stacked.
function fitTables() {
  const isTooWide = (table) => table.scrollWidth > table.closest(".md-typeset").clientWidth + 1;
  const isPhone = matchMedia("(max-width: 44.9em)").matches;
  document.body.removeAttribute("data-wide");
  for (const table of tables) table.toggleAttribute("data-stacked", isPhone);
  document.body.toggleAttribute("data-wide", !isPhone && tables.some(isTooWide));
  for (const table of tables.filter(isTooWide)) table.toggleAttribute("data-stacked", true);
}

fitTables();
addEventListener("resize", fitTables);
