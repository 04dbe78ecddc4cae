// Styles the model graph, scrolls it to the selected layer, and fills the dropdown that finds a layer.
// Cytoscape draws the graph on a canvas, where CSS does not apply, so this script reads the stylesheet's colours.

(() => {
  window.dash_clientside ??= {};
  window.dash_clientside.dashtrain ??= {};
  const callbacks = window.dash_clientside.dashtrain;

  const RESIZE_WAIT_MS = 100; // The canvas needs this time to take its new size.

  // Returns the value of a CSS colour variable in the current theme.
  function themeColour(name) {
    const element = document.body.appendChild(document.createElement("i"));
    element.style.color = `var(--${name})`;
    const resolved = getComputedStyle(element).color;
    element.remove();
    return resolved;
  }

  function scrollIntoView(position) {
    const pane = document.getElementById("graph-pane");
    if (!pane) return;
    const isVisible = position.y > pane.scrollTop && position.y < pane.scrollTop + pane.clientHeight;
    if (isVisible) return;
    pane.scrollTo({ top: position.y - pane.clientHeight / 2, left: position.x - pane.clientWidth / 2 });
  }

  // Returns the names that have all words of the search. Without a search, these are the names around `layer`.
  function findLayers(names, searchText, layer, most) {
    const words = searchText.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length > 0) {
      const matches = names.filter((name) => words.every((word) => name.toLowerCase().includes(word)));
      return { found: matches.slice(0, most), hasMore: matches.length > most };
    }
    const start = Math.max(Math.min(names.indexOf(layer) - most / 2, names.length - most), 0);
    return { found: names.slice(start, start + most), hasMore: names.length > most };
  }

  // The server registers these functions by name as clientside callbacks.
  Object.assign(callbacks, {
    // Returns the Cytoscape stylesheet for the current theme.
    graphStyle() {
      const styles = {
        node: {
          shape: "round-rectangle",
          width: "data(width)",
          height: "data(height)",
          label: "data(label)",
          color: themeColour("text"),
          "font-family": "system-ui, sans-serif",
          "font-size": 11,
          "line-height": 1.25,
          "text-wrap": "wrap",
          "text-valign": "center",
          "background-color": themeColour("card"),
          "border-color": themeColour("soft"),
          "border-opacity": 0.45,
          "border-width": 1,
          "overlay-opacity": 0,
          "z-index-compare": "manual",
          "z-index": 3,
        },
        ".weights": { "background-color": themeColour("accent-wash"), "border-color": themeColour("accent") },
        ".norm": { shape: "cut-rectangle", "background-color": themeColour("raised") },
        ".plain": { shape: "barrel" },
        ".input": {
          shape: "polygon",
          "shape-polygon-points": "-0.9 -1 1 -1 0.9 1 -1 1",
          "background-color": themeColour("raised"),
        },
        ".block": {
          "background-color": themeColour("raised"),
          ghost: "yes",
          "ghost-offset-x": 3,
          "ghost-offset-y": 3,
          "ghost-opacity": 0.7,
        },
        ".idle": {
          "background-color": themeColour("card"),
          "border-color": themeColour("soft"),
          "border-style": "dashed",
          color: themeColour("soft"),
        },
        ".measured": { "background-color": "data(fill)", color: "data(ink)" },
        ".broken": {
          "background-color": themeColour("critical-wash"),
          "border-color": themeColour("critical"),
          color: themeColour("critical"),
        },
        ".ailing": {
          "background-color": themeColour("warning-wash"),
          "border-color": themeColour("warning"),
          color: themeColour("warning"),
        },
        ".selected": {
          "border-color": themeColour("accent"),
          "border-opacity": 1,
          "border-width": 2,
          "border-style": "solid",
        },
        ".frame": {
          color: themeColour("soft"),
          "background-color": themeColour("soft"),
          "background-opacity": 0.05,
          "border-opacity": 0.25,
          "text-valign": "top",
          "text-halign": "right",
          "text-margin-x": "data(inset)",
          "text-margin-y": 17,
          "font-size": 10.5,
          "z-index": 1,
        },
        edge: {
          width: 1.2,
          "curve-style": "straight",
          "line-color": themeColour("soft"),
          "target-arrow-color": themeColour("soft"),
          "target-arrow-shape": "triangle",
          "arrow-scale": 0.65,
          events: "no",
          "z-index-compare": "manual",
          "z-index": 2,
        },
        ".bent": {
          "curve-style": "segments",
          "edge-distances": "node-position",
          "segment-weights": "data(along)",
          "segment-distances": "data(aside)",
        },
        ".skip": { "source-endpoint": "-50% 25%", "target-endpoint": "-50% -25%" },
        ".inferred": { "line-style": "dashed", "line-dash-pattern": [4, 3] },
      };
      return Object.entries(styles).map(([selector, style]) => ({ selector, style }));
    },

    // Dash's dropdown indexes every substring of every option, which takes a second for 10,000 layers.
    // So it gets only the options that it needs now. It must keep the selected layer, or it forgets its value.
    offerLayers(search, choices, layer, layerInDropdown) {
      if (!choices) return;
      const { names, most, note } = choices;
      const searchText = search ?? "";
      const { found, hasMore } = findLayers(names, searchText, layerInDropdown ?? layer, most);
      const offered = new Set([...found, layer, layerInDropdown, searchText.trim()]);
      const options = names.filter((name) => offered.has(name)).map((name) => ({ label: name, value: name }));
      if (hasMore) options.push({ label: note, value: "", search: searchText, disabled: true });
      window.dash_clientside.set_props("layer-search", { options });
    },

    revealLayer(layer, elements) {
      const position = elements.find((element) => element.data.layer === layer)?.position;
      if (position) setTimeout(() => scrollIntoView(position), RESIZE_WAIT_MS);
    },
  });
})();
