// SVG primitives and color scales, for the widgets that draw without plotly.
const TITLE_STYLE = { "font-size": 13, "font-weight": 600, fill: "#1c2430" };
const FONT_FAMILY = "Inter, system-ui, sans-serif";

/** Creates an SVG element. String children become text nodes, and are never parsed as markup. */
function createSvgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

const createSvg = (width, height, ...children) =>
  createSvgElement("svg", { width, height, viewBox: `0 0 ${width} ${height}`, "font-family": FONT_FAMILY }, ...children);
const createLabel = (x, y, text, attributes = {}) => createSvgElement("text", { x, y, "font-size": 12, fill: "#586270", ...attributes }, text);
const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
/** Makes line breaks, tabs and control characters visible. The last are invalid in an SVG file. */
const formatToken = (token) => token.replaceAll("\n", "↵").replaceAll("\t", "→").replace(/[\0-\x1f]/g, (character) => String.fromCharCode(0x2400 + character.charCodeAt(0)));
const truncateText = (text, maxLength) => ([...text].length > maxLength ? `${[...text].slice(0, maxLength - 1).join("")}…` : text);

const measuringContext = document.createElement("canvas").getContext("2d");
function measureText(text, fontSize) {
  measuringContext.font = `${fontSize}px ${FONT_FAMILY}`;
  return measuringContext.measureText(text).width;
}

/** Returns the [red, green, blue] at `level`, from 0 to 1, of `stops`: a plotly color scale of hexadecimal colors. */
function interpolateColor(stops, level) {
  const position = Math.min(Math.max(level || 0, 0), 1), index = Math.max(stops.findIndex(([stop]) => stop >= position), 1);
  const [[start, startColor], [end, endColor]] = [stops[index - 1], stops[index]];
  return [1, 3, 5].map((offset) => {
    const [low, high] = [startColor, endColor].map((color) => parseInt(color.slice(offset, offset + 2), 16));
    return Math.round(low + ((position - start) / (end - start)) * (high - low));
  });
}

/**
 * Returns a color scale: its `stops`, `getColor(value)`, and `ticks` as [level, label].
 * `getLevel` maps a value to the range from 0 to 1, and `tickLabels` lists [value, label].
 */
function createColorScale(stops, getLevel, tickLabels) {
  const palette = Array.from({ length: 256 }, (_, index) => interpolateColor(stops, index / 255));
  const getColor = (value) => palette[Math.round(255 * Math.min(Math.max(getLevel(value) || 0, 0), 1))];
  return { stops, getColor, ticks: tickLabels.map(([value, label]) => [getLevel(value), label]) };
}

const labelPercentTicks = (values) => values.map((value) => [value, `${Number((100 * value).toPrecision(2))}%`]);
const createLinearAttentionScale = (stops, maxWeight) =>
  createColorScale(stops, (weight) => weight / maxWeight, labelPercentTicks([0, maxWeight / 2, maxWeight]));

/** Returns a logarithmic scale up to 100%, which starts below uniform attention over `keyCount` keys. */
function createLogAttentionScale(stops, keyCount) {
  const decadeCount = Math.ceil(Math.log10(2 * keyCount));
  const ticks = Array.from({ length: decadeCount + 1 }, (_, decade) => 10 ** (decade - decadeCount));
  return createColorScale(stops, (weight) => 1 + Math.log10(weight) / decadeCount, labelPercentTicks(ticks));
}

const getCssColors = (color) => `background: rgb(${color}); color: ${color[0] * 0.3 + color[1] * 0.6 + color[2] * 0.1 < 135 ? "white" : "#1c2430"}`;

/** Returns the data URL of an image with one pixel for each of `colors`. A null color is transparent. */
function encodePixels(colors, columnCount) {
  const canvas = createElement("canvas", { width: columnCount, height: colors.length / columnCount });
  const bytes = new Uint8ClampedArray(4 * colors.length);
  colors.forEach((color, index) => color && bytes.set([...color, 255], 4 * index));
  canvas.getContext("2d").putImageData(new ImageData(bytes, columnCount), 0, 0);
  return canvas.toDataURL();
}

const createPixelImage = (attributes) => createSvgElement("image", { preserveAspectRatio: "none", style: "image-rendering: pixelated", ...attributes });

/** Returns the [row, column] of the pointer in `element`, which shows a grid of `rowCount` by `columnCount` cells. */
function getPointerCell({ clientX, clientY }, element, rowCount, columnCount) {
  const { left, top, width, height } = element.getBoundingClientRect();
  const getIndex = (fraction, count) => Math.min(Math.max(Math.floor(fraction * count), 0), count - 1);
  return [getIndex((clientY - top) / height, rowCount), getIndex((clientX - left) / width, columnCount)];
}

const COLOR_KEY_HEIGHT = 50;

/** Creates the key of `scale`: a titled bar with ticks, 230 pixels wide. */
function createColorKey(scale, title, x, y) {
  const [left, width] = [18, 190];
  const bar = encodePixels(Array.from({ length: 64 }, (_, index) => interpolateColor(scale.stops, index / 63)), 64);
  return createSvgElement(
    "g",
    { class: "color-key", transform: `translate(${x} ${y})` },
    createLabel(left, 14, title),
    createSvgElement("image", { href: bar, x: left, y: 20, width, height: 10, preserveAspectRatio: "none" }),
    ...scale.ticks.map(([level, label]) => createLabel(left + level * width, 44, label, { "font-size": 11, "text-anchor": "middle" })),
  );
}

/** Creates a button that saves the drawings in `element`, one below another, as one SVG file. `describe` returns its `title` and `name`. */
function createSaveButton(element, describe) {
  const saveDrawings = () => {
    const { title, name } = describe(), copies = [];
    let [width, height] = [1.15 * measureText(title, 13), 26];
    for (const drawing of element.querySelectorAll(".drawing > svg")) {
      copies.push(drawing.cloneNode(true));
      copies.at(-1).setAttribute("y", height);
      [width, height] = [Math.max(width, drawing.width.baseVal.value), height + drawing.height.baseVal.value];
    }
    const svg = createSvg(width, height, createSvgElement("rect", { width, height, fill: "white" }), createLabel(0, 16, formatToken(title), TITLE_STYLE), ...copies);
    const file = new Blob([new XMLSerializer().serializeToString(svg)], { type: "image/svg+xml" });
    createElement("a", { href: URL.createObjectURL(file), download: `${getFileName(element, name)}.svg` }).click();
  };
  return createElement("button", { onclick: saveDrawings }, "Save as SVG");
}
