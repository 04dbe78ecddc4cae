// Keeps the state of the view in the URL. A control only changes the URL, and the server renders what the URL says.
// The rendered page can be several clicks behind, so every change starts from the current URL, never from the page.

(() => {
  window.dash_clientside ??= {};
  window.dash_clientside.dashtrain ??= {};
  const callbacks = window.dash_clientside.dashtrain;

  // These parameters name a part of one layer or one session, so they are removed when the viewer leaves it.
  const RESET_LAYER = { parameter: null, output: null, y: null };
  const RESET_SESSION = { ...RESET_LAYER, worker: null, layer: null, open: null, shut: null, steps: null, step: null };
  // A link to another page keeps these parameters. The server does the same when it builds a link.
  const KEPT_BY_LINKS = ["x", "smooth", "pick", "loss"];
  const KEPT_BY_SIDEBAR_LINKS = ["session", "worker", ...KEPT_BY_LINKS];
  // The URL lists at most this many blocks of the graph as unfolded, and as many as folded.
  const MAX_FOLD_KEYS = 20;
  const MAX_Y_ZOOMS = 20; // The URL holds the y ranges of at most this many charts.

  let displayed = null; // The session and the worker that the page displays.

  function currentQuery() {
    return new URLSearchParams(location.search);
  }

  // Returns the words of a URL parameter that holds a list, such as `pick=a-b-c`.
  function readWords(name) {
    const text = currentQuery().get(name) ?? "";
    return text.split("-").filter(Boolean);
  }

  // Returns the inputs that triggered the running Dash callback and have a value.
  function triggeredInputs() {
    return window.dash_clientside.callback_context.triggered.filter((input) => input.value != null);
  }

  // Changes URL parameters, and moves to `page` if it is given. A null or empty value removes its parameter.
  // With `replaces`, the new URL takes the place of the current one in the browser's history.
  function navigate(changes, page, { replaces = false } = {}) {
    const query = currentQuery();
    // Pin the displayed session as soon as the viewer acts, so that a newer session does not replace it.
    const isMultiSessionPage = /\/(sessions|compare)\/?$/.test(location.pathname);
    if (displayed && !isMultiSessionPage && !query.has("session")) query.set("session", displayed.session);
    for (const [name, value] of Object.entries(changes)) {
      if (value === null || value === "") query.delete(name);
      else query.set(name, value);
    }
    const search = query.size ? `?${query}` : "";
    const pathname = page ? location.pathname.replace(/[^/]+\/?$/, page) : location.pathname;
    if (search === location.search && pathname === location.pathname) return;
    pushUrl(pathname + search, replaces);
  }

  // Adds the URL to the browser's history, and tells Dash that the URL has changed.
  function pushUrl(url, replaces = false) {
    if (replaces) history.replaceState({}, "", url);
    else history.pushState({}, "", url);
    window.dispatchEvent(new PopStateEvent("popstate"));
  }

  // Adds words to a list in the URL. If none of the words can be added, it removes all of them instead.
  // The argument is the JSON of a `Flip` from `widgets.py`.
  function toggleWords({ name, words, most: maxWords, obsolete }) {
    const currentWords = readWords(name).filter((word) => !obsolete.includes(word));
    const withWords = [...new Set([...currentWords, ...words])].slice(0, maxWords ?? Infinity);
    const withoutWords = currentWords.filter((word) => !words.includes(word));
    const canAdd = withWords.length > currentWords.length;
    const newWords = canAdd ? withWords : withoutWords;
    navigate({ [name]: newWords.join("-") });
  }

  // Makes every toggle button match the URL without waiting for the server.
  // Otherwise a viewer on a slow connection would click again, and undo the first click.
  function updateToggleButtons() {
    for (const button of document.querySelectorAll("[data-flip]")) {
      const { name, words, most: maxWords, is_inverted: isInverted } = JSON.parse(button.dataset.flip);
      const wordsInUrl = readWords(name).slice(0, maxWords ?? Infinity);
      const hasAllWords = words.every((word) => wordsInUrl.includes(word));
      const pressed = String(hasAllWords !== isInverted);
      if (button.ariaPressed !== pressed) button.ariaPressed = pressed;
    }
  }
  window.addEventListener("popstate", updateToggleButtons);
  window.addEventListener("_dashprivate_pushstate", updateToggleButtons);
  new MutationObserver(updateToggleButtons).observe(document.documentElement, {
    subtree: true,
    attributeFilter: ["data-flip", "aria-pressed"],
  });

  // Returns the URL parameter `y` with a new range for one chart. Without a range, that chart is zoomed out.
  function withYRange(chartKey, range) {
    const entries = (currentQuery().get("y") ?? "").split("*").filter(Boolean);
    const others = entries.filter((entry) => entry.split("_").slice(0, -2).join("_") !== chartKey);
    if (range) others.push([chartKey, ...range].join("_"));
    return others.slice(-MAX_Y_ZOOMS).join("*");
  }

  // Returns the ends of a dragged y range as values, with no more digits than a viewer can have meant.
  function readYRange(chartId, relayout) {
    const isLog = findPlot(chartId).layout.yaxis.type === "log";
    const ends = [relayout["yaxis.range[0]"], relayout["yaxis.range[1]"]];
    const [low, high] = isLog ? ends.map((end) => 10 ** end) : ends;
    const sharedDigits = Math.ceil(Math.log10(Math.max(Math.abs(low), Math.abs(high)) / (high - low)));
    const digits = Math.min(Math.max(sharedDigits, 0) + 3, 17);
    return [low, high].map((end) => Number(end.toPrecision(digits)));
  }

  // The result of these actions depends on the URL at the time of the click. The server refers to them by name.
  const RELATIVE_ACTIONS = {
    zoomOutY({ chart }) {
      navigate({ y: withYRange(chart, null) });
    },
    turnPage({ by: offset, pages: pageCount, parameter = "page" }) {
      const clamp = (page) => Math.min(Math.max(page, 1), pageCount);
      const currentPage = clamp(parseInt(currentQuery().get(parameter)) || 1);
      navigate({ [parameter]: clamp(currentPage + offset) });
    },
  };

  // The server built each link from the URL of that moment. If the URL has changed since then, this function
  // follows the link with the current values of the parameters that links keep.
  function followLinkWithCurrentQuery(event) {
    const link = event.target.closest("a[href*='/train/']");
    if (!link) return;
    const opensElsewhere = event.ctrlKey || event.metaKey || event.shiftKey || event.altKey || link.target;
    if (opensElsewhere || link.hasAttribute("download") || link.closest("#language")) return;

    const query = currentQuery();
    const url = new URL(link.href);
    const keptNames = link.closest("#rail") ? KEPT_BY_SIDEBAR_LINKS : KEPT_BY_LINKS;
    if (link.matches(".unpicks")) query.delete("pick"); // This link is about the session in view.
    const outdatedNames = keptNames.filter((name) => url.searchParams.get(name) !== query.get(name));
    if (outdatedNames.length === 0) return;
    for (const name of outdatedNames) {
      if (query.has(name)) url.searchParams.set(name, query.get(name));
      else url.searchParams.delete(name);
    }
    event.preventDefault();
    event.stopPropagation(); // Otherwise Dash would follow the outdated link.
    pushUrl(url);
  }
  document.addEventListener("click", followLinkWithCurrentQuery, { capture: true });

  // The browser sets the values of the dropdowns. If a server callback set them, Dash would delay a viewer's
  // selection until the server has responded, and that response would overwrite the selection.
  const dropdownValues = {}; // For each dropdown id, the value that this script or the viewer set last.
  const serverValues = {}; // For each dropdown id, the value that the server sent last, and the URL that it was for.

  function setDropdown(id, serverValue, currentValue) {
    serverValues[id] = { value: serverValue, url: location.href };
    if (serverValue === dropdownValues[id] && currentValue != null) return;
    dropdownValues[id] = serverValue;
    if (serverValue !== (currentValue ?? null)) window.dash_clientside.set_props(id, { value: serverValue });
  }

  // A viewer can select a value and go back before the server responds. The server then has nothing new to
  // send, so the dropdown is reset here.
  window.addEventListener("popstate", () => {
    for (const [id, { value, url }] of Object.entries(serverValues)) {
      if (url === location.href && document.getElementById(id)) setDropdown(id, value, dropdownValues[id]);
    }
  });

  // Remembers a value that the viewer selected, and returns true for it.
  // Returns false for a value from `setDropdown`, because such a value also runs the dropdown's callback.
  function acceptViewerSelection(id, value) {
    if (value == null || value === dropdownValues[id]) return false;
    dropdownValues[id] = value;
    return true;
  }

  // Makes a link in the language menu return to the current page after it has set the language.
  function setReturnUrl(languageLink) {
    const page = location.pathname.match(/([^/]+)\/?$/)[1];
    languageLink.search = new URLSearchParams({ next: `/train/${page}${location.search}` });
  }

  document.addEventListener("click", ({ target }) => {
    const queryButton = target.closest("[data-query]");
    if (queryButton) navigate(JSON.parse(queryButton.dataset.query));

    const toggleButton = target.closest("[data-flip]");
    if (toggleButton) toggleWords(JSON.parse(toggleButton.dataset.flip));

    const actionButton = target.closest("[data-relative]");
    if (actionButton) {
      const { action, ...details } = JSON.parse(actionButton.dataset.relative);
      RELATIVE_ACTIONS[action](details);
    }

    const languageLink = target.closest("#language a");
    if (languageLink) setReturnUrl(languageLink);
  });

  // A debounced dcc.Input restores the caret position in a timer. If the viewer types before the timer fires,
  // the characters end up in the wrong order. The filter boxes therefore ignore requests to move the caret.
  document.addEventListener("focusin", ({ target }) => {
    if (target.matches(".filter input")) target.setSelectionRange = () => {};
  });

  // Returns the plotly element of a chart. Dash writes an object id into the DOM as JSON with sorted keys.
  function findPlot(chartId) {
    const elementId = JSON.stringify(chartId, Object.keys(chartId).sort());
    return document.getElementById(elementId).querySelector(".js-plotly-plot");
  }

  // Returns the step at position `x` of a chart. A chart with time or tokens on its x axis carries the x
  // values of some steps, and the result is interpolated between those steps.
  function stepAtPosition(chartId, x) {
    const [times, steps] = findPlot(chartId).layout.meta?.clock ?? [];
    if (!times) return x;
    const right = times.findIndex((time) => time > x);
    if (right === -1) return steps.at(-1);
    if (right === 0) return steps[0];
    const left = right - 1;
    const stepsBetween = steps[right] - steps[left];
    const timeBetween = times[right] - times[left];
    return steps[left] + (stepsBetween * (x - times[left])) / timeBetween;
  }

  // Folds a block of the model graph if it is unfolded, and unfolds it otherwise.
  function toggleBlock(node) {
    const isUnfolded = "inset" in node; // Only the frame around an unfolded block has an inset.
    const addTo = isUnfolded ? "shut" : "open";
    const removeFrom = isUnfolded ? "open" : "shut";
    const otherKeys = (name) => readWords(name).filter((key) => key !== String(node.key));
    navigate({
      [addTo]: [...otherKeys(addTo), node.key].slice(-MAX_FOLD_KEYS).join("-"),
      [removeFrom]: otherKeys(removeFrom).join("-"),
    });
  }

  // Returns the layer that a clicked point belongs to, in a line chart or in a heat map.
  function layerAtPoint(chartId, point) {
    const plot = findPlot(chartId);
    const trace = plot.data[point.curveNumber];
    return trace.legendgroup ?? plot.layout.meta?.layers[trace.y.indexOf(point.y)];
  }

  // Other scripts call `navigate` and `pushUrl`. The server registers the other functions by name as clientside callbacks.
  Object.assign(callbacks, {
    navigate,
    pushUrl,
    showSession(_response, selection, sessionInDropdown, workerInDropdown) {
      displayed = selection;
      setDropdown("session", selection?.session ?? null, sessionInDropdown);
      setDropdown("worker", selection?.worker ?? null, workerInDropdown);
    },
    showLayer(_response, searchText, choices, layer, layerInDropdown) {
      callbacks.offerLayers(searchText, choices, layer, layerInDropdown); // A value must come after its option.
      setDropdown("layer-search", layer ?? null, layerInDropdown);
    },
    pickSession(session) {
      if (!acceptViewerSelection("session", session)) return;
      const pageShowsNoSingleSession = /\/(sessions|compare|help)\/?$/.test(location.pathname);
      // The ticked sessions would hide the chosen one.
      const untick = /\/(metrics|media)\/?$/.test(location.pathname) ? { pick: null, hide: null } : {};
      navigate({ ...RESET_SESSION, ...untick, session }, pageShowsNoSingleSession ? "overview" : null);
    },
    pickWorker(worker) {
      if (acceptViewerSelection("worker", worker)) navigate({ worker });
    },
    pickLayer(layer) {
      if (acceptViewerSelection("layer-search", layer)) navigate({ ...RESET_LAYER, layer, shut: null });
    },
    tapNode(node) {
      if (!node) return;
      if (node.layer) navigate({ ...RESET_LAYER, layer: node.layer });
      else toggleBlock(node);
    },
    typeFilter() {
      const filterBoxes = window.dash_clientside.callback_context.inputs_list[0];
      for (const { id, value } of filterBoxes) {
        const typedText = value ?? "";
        const textInUrl = currentQuery().get(id.query) ?? "";
        if (typedText !== textInUrl) navigate({ [id.query]: typedText, page: null });
      }
    },
    restoreFilters() {
      const filterBoxes = window.dash_clientside.callback_context.outputs_list;
      return filterBoxes.map(({ id }) => currentQuery().get(id.query) ?? "");
    },
    zoom() {
      for (const { prop_id: propertyId, value: relayout } of triggeredInputs()) {
        // Dash names the input as the JSON of the chart's id, followed by ".relayoutData".
        const chartId = JSON.parse(propertyId.slice(0, propertyId.lastIndexOf(".")));
        const changes = {};
        if (relayout["xaxis.autorange"]) changes.steps = null;
        if (relayout["yaxis.autorange"]) changes.y = withYRange(chartId.chart, null);
        if ("yaxis.range[0]" in relayout && "yaxis.range[1]" in relayout) {
          changes.y = withYRange(chartId.chart, readYRange(chartId, relayout));
        }
        if ("xaxis.range[0]" in relayout && "xaxis.range[1]" in relayout) {
          const start = stepAtPosition(chartId, relayout["xaxis.range[0]"]);
          const end = stepAtPosition(chartId, relayout["xaxis.range[1]"]);
          const firstStep = Math.max(0, Math.floor(start));
          const lastStep = Math.max(firstStep + 1, Math.ceil(end));
          changes.steps = `${firstStep}-${lastStep}`;
        }
        if (Object.keys(changes).length > 0) navigate(changes);
      }
    },
    clickChart() {
      const chartId = window.dash_clientside.callback_context.triggered_id;
      const point = triggeredInputs()[0]?.value.points[0];
      if (!point) return;
      if (chartId.clicks === "step") {
        const step = Math.round(stepAtPosition(chartId, point.x));
        navigate({ step: Math.max(0, step) });
      }
      if (chartId.clicks === "layer") {
        const layer = layerAtPoint(chartId, point);
        if (layer) navigate({ ...RESET_LAYER, layer, shut: null }, "model");
      }
    },
  });
})();
