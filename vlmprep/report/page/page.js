"use strict";

for (const section of document.querySelectorAll("[data-filtered]")) {
  const filters = section.querySelector(".filters");
  if (!filters) continue;
  const items = [...section.querySelectorAll("[data-item]")];
  const selects = [...filters.querySelectorAll("select")];
  const search = filters.querySelector("input");

  const apply = () => {
    const words = search.value.trim().toLowerCase();
    for (const item of items) {
      const chosen = selects.every((select) => !select.value || item.dataset[select.name] === select.value);
      item.hidden = !(chosen && item.textContent.toLowerCase().includes(words));
    }
    const shown = items.filter((item) => !item.hidden).length;
    filters.querySelector("output").value = `${shown} of ${items.length} shown`;
  };
  filters.addEventListener("input", apply);
  addEventListener("pageshow", apply); // A reload keeps what was chosen.

  // A link in a pack's bar must reach its sample, even one that the filters hide.
  document.addEventListener("click", (event) => {
    const anchor = event.target.closest("a[href]")?.hash.slice(1);
    if (!items.some((item) => item.id === anchor && item.hidden)) return;
    for (const control of [...selects, search]) control.value = "";
    apply();
  });
}

const dialog = document.querySelector("dialog");
dialog.addEventListener("click", () => dialog.close());
for (const button of document.querySelectorAll(".previews button")) {
  button.addEventListener("click", () => {
    dialog.firstElementChild.replaceChildren(button.firstElementChild.cloneNode(true));
    dialog.showModal();
  });
}
