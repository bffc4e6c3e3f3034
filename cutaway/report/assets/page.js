// Each element with data-draw="NAME" contains a JSON payload, and is rendered by widgets.NAME(element, payload).
const widgets = {};
const LEGEND_ROW_HEIGHT = 30; // must equal LEGEND_ROW_HEIGHT in style.py

/** Creates a DOM element. String children become text nodes, and are never parsed as HTML. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Appends a labeled <select> to `parent` and returns it. `values` stand for the `choices` in the page's URL. */
function appendSelect(parent, label, choices, onchange, values = choices) {
  const options = choices.map((choice, index) => createElement("option", { value: values[index] }, String(choice)));
  const select = createElement("select", { name: label, onchange }, ...options);
  parent.append(createElement("label", {}, label, select));
  return select;
}

/** Lists the named controls of the widget `element`, each with its key in the URL. Keys are unique on the page. */
function listControls(element) {
  const widgetIndex = [...document.querySelectorAll("[data-draw]:not([data-draw=figure], [data-draw=table])")].indexOf(element);
  const suffix = widgetIndex > 0 ? `-${widgetIndex}` : "";
  return [...element.querySelectorAll("select[name], input[name]")].map((control) => [control.name.toLowerCase() + suffix, control]);
}

/** Sets the controls of the widget `element` from the URL's fragment. Ignores values that a control does not offer. */
function restoreControls(element) {
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const [key, control] of listControls(element)) {
    const value = parameters.get(key);
    if (value !== null && (!control.options || [...control.options].some((option) => option.value === value))) control.value = value;
  }
}

/** Writes the controls of the widget `element` to the URL's fragment, so that the URL opens the same view. */
function saveControls(element) {
  if (location.protocol === "about:") return; // a notebook's frame has no URL
  const parameters = new URLSearchParams(location.hash.slice(1));
  for (const [key, { value }] of listControls(element)) value === "" ? parameters.delete(key) : parameters.set(key, value);
  history.replaceState(null, "", `#${parameters}`);
}

const selectionHandlers = [];

/** Lets the report's table rows and figures open the widget `element`, if `accepts` their selection, such as a layer and a head. */
function handleSelections(element, accepts, select) {
  selectionHandlers.push({ element, accepts, select });
}

/** Returns a function that shows `selection` in a widget of the report that contains `source`, or undefined if none can. */
function findSelectionAction(source, selection) {
  const handler = selectionHandlers.find(({ element, accepts }) => element.closest("main").contains(source) && accepts(selection));
  return handler && (async () => {
    await handler.select(selection);
    if (handler.element.contains(source)) return;
    handler.element.querySelector("select")?.focus({ preventScroll: true });
    handler.element.scrollIntoView({ block: "nearest" });
  });
}

/** Calls `action` on a click on `element`, or on Enter or Space. */
function onActivate(element, action) {
  element.onclick = action;
  element.onkeydown = (event) => {
    if (event.target !== element || !["Enter", " "].includes(event.key)) return;
    event.preventDefault();
    action();
  };
  return element;
}

/** Makes `items` one tab stop, at `initialIndex`. The arrow keys, Home and End move the focus, and call `onMove(index)`. */
function enableArrowKeys(items, onMove = () => {}, initialIndex = 0) {
  items.forEach((item, index) => {
    item.tabIndex = index === initialIndex ? 0 : -1;
    item.addEventListener("keydown", (event) => {
      const targets = { ArrowLeft: index - 1, ArrowUp: index - 1, ArrowRight: index + 1, ArrowDown: index + 1, Home: 0, End: items.length - 1 };
      const target = items[targets[event.key]];
      if (!target) return;
      event.preventDefault();
      for (const other of items) other.tabIndex = other === target ? 0 : -1;
      target.focus();
      onMove(targets[event.key]);
    });
  });
}

/** Returns a file name without a suffix, from the name of the model in the report of `element`, and `name`. */
function getFileName(element, name) {
  const modelName = element.closest("main").dataset.model.split(/[\\/]/).at(-1);
  return `${modelName} ${name}`.replace(/[^\p{L}\p{N}.]+/gu, "-").replace(/^[-.]+|-+$/g, "");
}

/** Decodes the output of `encode_array` in page.py to an ArrayBuffer. */
async function decodeArray(text) {
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer();
}

// In a collapsed notebook cell, the initial `clientWidth` is 0.
const getWidth = (element) => Math.max(element.clientWidth, 240);

/** Calls `render` now, and again whenever the width of `element` changes. */
function renderResponsively(element, render) {
  let width = element.clientWidth;
  new ResizeObserver(() => element.clientWidth !== width && (width = element.clientWidth) && requestAnimationFrame(render)).observe(element);
  return render();
}

/** Saves the plot in `element` as an SVG file that is named after `name`, with the title of its section. */
function savePlot(element, name) {
  const { width, height, title = {}, margin = {} } = element.layout;
  const heading = createElement("span", {}, element.closest("section").querySelector("h2").textContent).innerHTML;
  const lines = heading.match(new RegExp(`\\S.{0,${Math.floor(width / 9)}}(?=\\s|$)|\\S+`, "g")) ?? [];
  const text = [...lines, ...(title.text ? [title.text] : [])].join("<br>");
  const top = 18 * text.split("<br>").length + 18;
  const layout = { ...element.layout, title: { text, yref: "container", y: 1, yanchor: "top", pad: { t: 18 } }, margin: { ...margin, t: top } };
  const options = { format: "svg", filename: getFileName(element, name), width, height: height + top - (margin.t ?? 12) };
  return Plotly.downloadImage({ data: element.data, layout }, options);
}

/** Renders a plot at the width of `element`. Preserves `layout.meta.aspect`, and adds height if the legend wraps. */
async function renderPlot(element, data, layout, name) {
  const saveButton = { name: "Save as SVG", icon: Plotly.Icons.camera, click: () => savePlot(element, name) };
  const config = { displaylogo: false, showSendToCloud: false, modeBarButtons: [[saveButton]] };
  const { meta, margin, width: maxWidth = Infinity, height: maxHeight = 360 } = layout;
  const width = Math.max(Math.min(getWidth(element), maxWidth), meta?.narrowest ?? 0);
  const height = meta?.aspect ? Math.min(maxHeight, meta.aspect * (width - (margin?.l ?? 0)) + (margin?.t ?? 0)) : maxHeight;
  await Plotly.react(element, data, { ...layout, width, height }, config);
  const legend = layout.template?.layout.legend?.orientation === "h" && element.querySelector(".legend .bg");
  const extraHeight = legend ? legend.height.baseVal.value - LEGEND_ROW_HEIGHT : 0;
  if (extraHeight > 0) await Plotly.relayout(element, { height: height + extraHeight });
}

/** Returns the fields, such as layer and head, that a clicked point selects. See `Chart.link_cells` and `Chart.link_tiles`. */
function getPointSelection(meta, { x, y, pointNumber, data }) {
  if (meta?.tiles) return meta.tiles.rows[Math.floor(y / meta.tiles.height)]?.[Math.floor(x / meta.tiles.width)] ?? {};
  if (meta?.cells) return { ...meta.cells.fields, [meta.cells.x]: x, [meta.cells.y]: y };
  return data.meta?.selections?.[pointNumber] ?? {};
}

widgets.figure = async (element, { data, layout }) => {
  await renderResponsively(element, () => renderPlot(element, data, layout, element.dataset.name));
  // A click bubbles up as a "figureclick" event, so that other widgets of the report can handle it.
  const createClickEvent = (event) => new CustomEvent("figureclick", { bubbles: true, detail: { meta: layout.meta, event } });
  const findAction = ({ points: [point] }) => findSelectionAction(element, getPointSelection(layout.meta, point));
  element.on("plotly_click", (event) => (element.dispatchEvent(createClickEvent(event)), findAction(event)?.()));
  element.on("plotly_hover", (event) => element.classList.toggle("linked", Boolean(findAction(event))));
  element.on("plotly_unhover", () => element.classList.remove("linked"));
};

widgets.table = (element, { columns, data, total }) => {
  const isNumeric = columns.map((_, column) => data.some((row) => typeof row[column] === "number"));
  const getCellProperties = (column) => ({ className: isNumeric[column] ? "number" : "" });
  // All cells of a column have the same number of decimals, so that their decimal points align.
  const decimals = columns.map((_, column) => {
    const magnitudes = data.map((row) => Math.abs(row[column])), maxMagnitude = Math.max(...magnitudes);
    return magnitudes.every(Number.isInteger) ? 0 : maxMagnitude >= 100 ? 2 : maxMagnitude >= 0.1 ? 3 : 4;
  });
  const formatCell = (value, column) => {
    if (value === null) return "–";
    if (typeof value !== "number" || !decimals[column]) return String(value);
    const magnitude = Math.abs(value);
    return magnitude && (magnitude < 10 ** (1 - decimals[column]) || magnitude >= 1e6) ? value.toExponential(1) : value.toFixed(decimals[column]);
  };
  const body = createElement("tbody");
  const createCell = (value, column) => createElement("td", getCellProperties(column), formatCell(value, column));
  const createRow = (row) => {
    const action = findSelectionAction(element, Object.fromEntries(columns.map((name, column) => [name, row[column]])));
    const tableRow = createElement("tr", { className: action ? "linked" : "" }, ...row.map(createCell));
    return action ? onActivate(tableRow, action) : tableRow;
  };
  const renderRows = () => {
    body.replaceChildren(...data.map(createRow));
    enableArrowKeys([...body.querySelectorAll(".linked")]);
  };
  const sortRows = (column) => {
    const sign = headers[column].ariaSort === "descending" ? 1 : -1;
    headers.forEach((header) => (header.ariaSort = null));
    headers[column].ariaSort = sign > 0 ? "ascending" : "descending";
    data.sort(({ [column]: a }, { [column]: b }) => (a === null) - (b === null) || sign * ((a > b) - (a < b)));
    renderRows();
  };
  const headers = columns.map((name, column) =>
    onActivate(createElement("th", { ...getCellProperties(column), tabIndex: 0 }, String(name).replaceAll("_", " ")), () => sortRows(column)),
  );
  renderRows();
  const table = createElement("table", {}, createElement("thead", {}, createElement("tr", {}, ...headers)), body);
  element.append(createElement("div", { className: total > 20 ? "scroll long" : "scroll" }, table));
  const rowSummary = total > data.length ? `The first ${data.length} of ${total} rows; the CSV file has all rows.` : `${total} rows.`;
  if (total > 20) element.append(createElement("p", { className: "caption reading" }, `${rowSummary} Click a column header to sort.`));
};

addEventListener("DOMContentLoaded", async () => {
  // Tables come last, because their rows link to the other widgets.
  for (const element of ["[data-draw]:not([data-draw=table])", "[data-draw=table]"].flatMap((selector) => [...document.querySelectorAll(selector)])) {
    const payload = JSON.parse(element.firstElementChild.textContent);
    element.replaceChildren();
    await widgets[element.dataset.draw](element, payload);
  }
  if (window.frameElement?.hasAttribute("data-fit")) {
    new ResizeObserver(() => (frameElement.style.height = `${document.body.offsetHeight + 1}px`)).observe(document.body);
  }
  document.body.dataset.ready = "";
});
addEventListener("hashchange", () => location.reload());
