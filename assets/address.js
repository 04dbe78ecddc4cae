// The address holds the whole view. Controls change it, and the server draws what it says.

(() => {
  const callbacks = ((window.dash_clientside ??= {}).dashtrain ??= {});
  // What names a part of one model or one run means nothing in another.
  const OF_A_LAYER = { parameter: null, output: null };
  const OF_A_SESSION = { ...OF_A_LAYER, worker: null, layer: null, open: null, shut: null, steps: null, step: null };
  const MOST_FOLDS = 20;
  let shown = null;

  const query = () => new URLSearchParams(location.search);
  const triggered = () => window.dash_clientside.callback_context.triggered.filter((each) => each.value != null);

  // Sets or, for null, removes parameters, on this page or another.
  function go(changes, page) {
    const next = query();
    // Once a viewer acts, a newer session must not take the page from under them.
    const isAboutAll = /\/(sessions|compare)\/?$/.test(location.pathname);
    if (shown && !isAboutAll && !next.has("session")) next.set("session", shown.session);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null || value === "") next.delete(name);
      else next.set(name, value);
    }
    const search = next.size ? `?${next}` : "";
    const pathname = page ? location.pathname.replace(/[^/]+\/?$/, page) : location.pathname;
    if (search === location.search && pathname === location.pathname) return;
    history.pushState({}, "", pathname + search);
    window.dispatchEvent(new PopStateEvent("popstate"));
  }

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-query]");
    if (button) go(JSON.parse(button.dataset.query));
    const language = event.target.closest("#language a");
    if (language) language.search = new URLSearchParams({ next: `/train/${location.pathname.match(/([^/]+)\/?$/)[1]}${location.search}` });
  });

  // A debounced dcc.Input puts the caret back in a timer. If more keys came first, that jumbles them.
  document.addEventListener("focusin", ({ target }) => {
    if (target.matches(".filter input")) target.setSelectionRange = () => {};
  });

  const plotOf = (id) => document.getElementById(JSON.stringify(id, Object.keys(id).sort())).querySelector(".js-plotly-plot");

  // A chart over time carries the times of some steps.
  function stepAt(id, x) {
    const [times, steps] = plotOf(id).layout.meta?.clock ?? [];
    if (!times) return x;
    const next = times.findIndex((time) => time > x);
    if (next <= 0) return steps.at(next);
    return steps[next - 1] + ((steps[next] - steps[next - 1]) * (x - times[next - 1])) / (times[next] - times[next - 1]);
  }

  Object.assign(callbacks, {
    go,
    remember(now) {
      shown = now;
    },
    pickSession(session, now) {
      if (session != null && session !== now?.session) go({ ...OF_A_SESSION, session }, /\/(sessions|compare|help)\/?$/.test(location.pathname) && "overview");
    },
    pickWorker(worker, now) {
      if (worker != null && worker !== now?.worker) go({ worker });
    },
    pickLayer(layer, now) {
      if (layer != null && layer !== now) go({ ...OF_A_LAYER, layer, shut: null });
    },
    tapNode(node) {
      if (!node) return;
      if (node.layer) return go({ ...OF_A_LAYER, layer: node.layer });
      const others = (name) => (query().get(name) ?? "").split("-").filter((key) => key && key !== `${node.key}`);
      const [into, outOf] = "inset" in node ? ["shut", "open"] : ["open", "shut"];
      go({ [into]: [...others(into), node.key].slice(-MOST_FOLDS).join("-"), [outOf]: others(outOf).join("-") });
    },
    typeFilter() {
      for (const { id, value } of window.dash_clientside.callback_context.inputs_list[0]) {
        if ((value ?? "") !== (query().get(id.query) ?? "")) go({ [id.query]: value ?? null, page: null });
      }
    },
    restoreFilters() {
      return window.dash_clientside.callback_context.outputs_list.map(({ id }) => query().get(id.query) ?? "");
    },
    zoom() {
      for (const { prop_id, value } of triggered()) {
        const id = JSON.parse(prop_id.slice(0, prop_id.lastIndexOf(".")));
        if (value["xaxis.autorange"]) go({ steps: null });
        if (!("xaxis.range[0]" in value && "xaxis.range[1]" in value)) continue;
        const first = Math.max(0, Math.floor(stepAt(id, value["xaxis.range[0]"])));
        go({ steps: `${first}-${Math.max(first + 1, Math.ceil(stepAt(id, value["xaxis.range[1]"])))}` });
      }
    },
    clickChart() {
      const { triggered_id: id } = window.dash_clientside.callback_context;
      const point = triggered()[0]?.value.points[0];
      if (point && id.clicks === "step") go({ step: Math.max(0, Math.round(stepAt(id, point.x))) });
      if (point && id.clicks === "layer") {
        const plot = plotOf(id);
        const trace = plot.data[point.curveNumber];
        const layer = trace.legendgroup ?? plot.layout.meta?.layers[trace.y.indexOf(point.y)];
        if (layer) go({ ...OF_A_LAYER, layer, shut: null }, "model");
      }
    },
  });
})();
