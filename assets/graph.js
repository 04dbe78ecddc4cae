// The look of the model graph. It is drawn on a canvas, so it takes its colours from the stylesheet here.

(() => {
  const callbacks = ((window.dash_clientside ??= {}).dashtrain ??= {});

  function colour(name) {
    const probe = document.body.appendChild(document.createElement("i"));
    probe.style.color = `var(--${name})`;
    const resolved = getComputedStyle(probe).color;
    probe.remove();
    return resolved;
  }

  Object.assign(callbacks, {
    graphStyle() {
      const styles = {
        node: {
          shape: "round-rectangle",
          width: "data(width)",
          height: "data(height)",
          label: "data(label)",
          color: colour("text"),
          "font-family": "system-ui, sans-serif",
          "font-size": 11,
          "line-height": 1.25,
          "text-wrap": "wrap",
          "text-valign": "center",
          "background-color": colour("card"),
          "border-color": colour("soft"),
          "border-opacity": 0.45,
          "border-width": 1,
          "overlay-opacity": 0,
          "z-index-compare": "manual",
          "z-index": 3,
        },
        ".weights": { "background-color": colour("accent-wash"), "border-color": colour("accent") },
        ".norm": { shape: "cut-rectangle", "background-color": colour("raised") },
        ".plain": { shape: "barrel" },
        ".input": { shape: "polygon", "shape-polygon-points": "-0.9 -1 1 -1 0.9 1 -1 1", "background-color": colour("raised") },
        ".block": { "background-color": colour("raised"), ghost: "yes", "ghost-offset-x": 3, "ghost-offset-y": 3, "ghost-opacity": 0.7 },
        ".idle": { "background-color": colour("card"), "border-color": colour("soft"), "border-style": "dashed", color: colour("soft") },
        ".measured": { "background-color": "data(fill)", color: "data(ink)" },
        ".broken": { "background-color": colour("critical-wash"), "border-color": colour("critical"), color: colour("critical") },
        ".ailing": { "background-color": colour("warning-wash"), "border-color": colour("warning"), color: colour("warning") },
        ".selected": { "border-color": colour("accent"), "border-opacity": 1, "border-width": 2, "border-style": "solid" },
        ".frame": {
          color: colour("soft"),
          "background-color": colour("soft"),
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
          "line-color": colour("soft"),
          "target-arrow-color": colour("soft"),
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

    revealLayer(layer, elements) {
      const place = elements.find((each) => each.data.layer === layer)?.position;
      // After the canvas has taken its new size.
      setTimeout(() => {
        const pane = document.getElementById("graph-pane");
        if (!pane || !place || (place.y > pane.scrollTop && place.y < pane.scrollTop + pane.clientHeight)) return;
        pane.scrollTo({ top: place.y - pane.clientHeight / 2, left: place.x - pane.clientWidth / 2 });
      }, 100);
    },
  });
})();
