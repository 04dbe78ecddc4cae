// Saving a card's charts as pictures, and closing menus.

(() => {
  async function savePictures(card) {
    const title = card.querySelector("h2 span").textContent;
    const background = getComputedStyle(card).backgroundColor;
    const plots = card.querySelectorAll(".js-plotly-plot");
    for (const [index, plot] of plots.entries()) {
      // The page keeps its keys outside the figure, and a picture needs them inside.
      const named = plot.data.filter((trace) => trace.name && trace.showlegend !== false && trace.type !== "heatmap");
      const layout = { ...structuredClone(plot.layout), paper_bgcolor: background, showlegend: named.length > 1 };
      layout.title = { text: title.replaceAll("&", "&amp;").replaceAll("<", "&lt;"), x: 0.01, font: { size: 14 } };
      layout.margin = { ...layout.margin, t: 40 };
      layout.legend = {};
      const filename = title.replace(/[^\p{L}\p{N}]+/gu, "-") + (plots.length > 1 ? `-${index + 1}` : "");
      const size = { width: Math.max(plot.clientWidth, 720), height: Math.max(plot.clientHeight, 320) + 40, scale: 2 };
      await Plotly.downloadImage({ data: plot.data, layout }, { format: "png", filename, ...size });
    }
  }

  function closeMenus(except) {
    for (const menu of document.querySelectorAll("details.menu[open]")) if (menu !== except) menu.open = false;
  }

  document.addEventListener("click", ({ target }) => {
    if (target.closest("[data-png]")) savePictures(target.closest(".card"));
    closeMenus(target.closest(".item") ? null : target.closest("details.menu"));
  });
  document.addEventListener("keydown", ({ key, target }) => {
    if (key !== "Escape") return;
    target.closest("details.menu")?.querySelector("summary").focus();
    closeMenus();
  });
})();
