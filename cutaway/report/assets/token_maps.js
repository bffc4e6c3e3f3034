// Per-token values of a few examples in each layer, as overlays on images or as the background color of text tokens.
widgets.token_maps = async (element, { names, pictures: images, words: tokens, grid, layers: layerCount, layer: initialLayer, ratio, conditions, colors }) => {
  const MEASURE_LABELS = { norm: "norm", activation: "largest activation", attention: "attention received" };
  const measures = Object.keys(MEASURE_LABELS).filter((key) => key in conditions[0]);
  for (const condition of conditions) {
    for (const key of ["outlier", ...measures]) condition[key] = new Float32Array(await decodeArray(condition[key]));
  }
  const tokenCount = conditions[0].outlier.length / names.length / layerCount;
  /** Returns the unpadded row of `values`, which has shape (example, layer, token). */
  const getTokenValues = (values, example, layer) => {
    const start = (example * layerCount + layer) * tokenCount;
    return values.subarray(start, start + (tokens?.[example].length ?? tokenCount));
  };
  const computeMedian = (values) => values.slice().sort()[(values.length - 1) >> 1];
  const formatNumber = (value) => String(Number(value.toPrecision(3)));
  const truncateName = (name, maxLength) => (name.length > maxLength ? `…${name.slice(1 - maxLength)}` : name);

  const controls = createElement("div", { className: "controls" });
  const update = () => (renderView(), saveControls(element));
  const measureSelect = appendSelect(controls, "Map", measures.map((key) => MEASURE_LABELS[key]), () => update(), measures);
  const exampleSelect = appendSelect(controls, "Example", names.map((name) => truncateText(name, 44)), () => update(), [...names.keys()]);
  const layerSlider = createElement("input", { type: "range", name: "block", min: 0, max: layerCount - 1, value: initialLayer, oninput: () => update() });
  const layerOutput = createElement("output");
  controls.append(createElement("label", {}, "Block", layerSlider, layerOutput));
  const view = createElement("div", { className: "drawing" }), tokenSummary = createElement("p", { className: "caption readout", role: "status" });
  element.append(controls, view, tokenSummary);
  let selectedToken = null; // the condition and the index of the token that was last pointed at

  /** Returns the one scale of all tiles: of attention weights, or of a value over the median of its example and layer. */
  function createScale() {
    const stops = images ? colors.image : colors.text;
    if (measureSelect.value === "attention") return createLogAttentionScale(stops, tokenCount);
    const ticks = [0.5, ...(ratio >= 3 ? [1] : []), 2 * ratio].map((multiple) => [multiple, formatNumber(multiple)]);
    return createColorScale(stops, (multiple) => Math.log(2 * multiple) / Math.log(4 * ratio), ticks);
  }

  function computeColors(scale, condition, example, layer) {
    const values = getTokenValues(condition[measureSelect.value], example, layer);
    const unit = measureSelect.value === "attention" ? 1 : computeMedian(values);
    return Array.from(values, (value) => scale.getColor(value / unit));
  }

  const createKey = (scale, y) => createColorKey(scale, MEASURE_LABELS[measureSelect.value] + (measureSelect.value === "attention" ? "" : " / median"), 0, y);

  /** Describes `selectedToken` in `example` and `layer`. */
  function showTokenSummary(example, layer) {
    const [condition, token] = selectedToken ?? [], norms = condition && getTokenValues(condition.norm, example, layer);
    if (!(token < norms?.length)) return (tokenSummary.textContent = "Hover over a token for its values, or use the arrow keys.");
    const items = measures.map((key) => {
      const value = getTokenValues(condition[key], example, layer)[token];
      return `${MEASURE_LABELS[key]} ${key === "attention" ? `${formatNumber(100 * value)}%` : formatNumber(value)}`;
    });
    items[0] += ` (${formatNumber(norms[token] / computeMedian(norms))} times the median)`;
    const position = images
      ? `${names[example]} (${condition.name}), row ${Math.floor(token / grid[1])}, column ${token % grid[1]}`
      : `“${formatToken(tokens[example][token]).trim()}” at position ${token}`;
    tokenSummary.textContent = `Block ${layer}, ${position}: ${items.join(", ")}.`;
  }

  function selectToken(condition, example, layer, token) {
    selectedToken = [condition, token];
    showTokenSummary(example, layer);
  }

  /** Creates an opaque map of the values of `condition`, or the image if `condition` is null. */
  function createTile(scale, condition, example, layer, x, y, width, height) {
    const [rows, columns] = grid, group = createSvgElement("g", { transform: `translate(${x} ${y})`, class: "tile linked" });
    const href = condition ? encodePixels(computeColors(scale, condition, example, layer), columns) : images[example];
    const image = createPixelImage({ width, height, href, ...(!condition && { style: "" }) });
    group.append(image);
    group.onclick = () => selectTile(example, layer);
    if (!condition) return group;
    const [patchWidth, patchHeight] = [width / columns, height / rows];
    getTokenValues(condition.outlier, example, layer).forEach((isOutlier, token) => {
      if (!isOutlier) return;
      const rect = { x: (token % columns) * patchWidth, y: Math.floor(token / columns) * patchHeight, width: patchWidth, height: patchHeight };
      group.append(createSvgElement("rect", { ...rect, class: "outlier", fill: "none", stroke: colors.outline, "stroke-width": 1.3 }));
    });
    group.onpointermove = (event) => {
      const [row, column] = getPointerCell(event, image, rows, columns);
      selectToken(condition, example, layer, row * columns + column);
    };
    return group;
  }

  function moveSelectedPatch(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -grid[1], ArrowDown: grid[1] }[event.key];
    if (!step) return;
    event.preventDefault();
    const [condition, token] = selectedToken ?? [conditions[0], -step];
    selectToken(condition, exampleSelect.selectedIndex, Number(layerSlider.value), Math.min(Math.max(token + step, 0), tokenCount - 1));
  }

  function renderImages(selectedLayer, selectedExample) {
    const [totalWidth, leftMargin, gap] = [getWidth(element), 52, 5], nodes = [];
    const scale = createScale();
    let y = 0;
    /** Appends a tile for each of `rowConditions` and each [example, layer, label] of `columns`, wrapping at `minTileWidth`. */
    const appendGrid = (title, rowConditions, minTileWidth, columns) => {
      nodes.push(createLabel(0, (y += 18), title, TITLE_STYLE));
      const lineCount = Math.ceil(columns.length / Math.floor((totalWidth - leftMargin + gap) / (minTileWidth + gap)));
      const columnsPerLine = Math.ceil(columns.length / lineCount);
      const width = Math.min((totalWidth - leftMargin + gap) / columnsPerLine - gap, 260, (260 * grid[1]) / grid[0]), height = (width * grid[0]) / grid[1];
      for (let start = 0; start < columns.length; start += columnsPerLine) {
        const lineColumns = columns.slice(start, start + columnsPerLine), getLeft = (index) => leftMargin + index * (width + gap);
        y += 18;
        lineColumns.forEach(([example, layer, label], index) => {
          const style = { "text-anchor": "middle", ...(example === selectedExample && layer === selectedLayer && TITLE_STYLE) };
          nodes.push(createLabel(getLeft(index) + width / 2, y, truncateName(label, Math.floor(width / 7.5)), style));
        });
        y += gap;
        for (const condition of rowConditions) {
          nodes.push(createLabel(0, y + height / 2 + 4, condition?.name ?? "image"));
          nodes.push(...lineColumns.map(([example, layer], index) => createTile(scale, condition, example, layer, getLeft(index), y, width, height)));
          y += height + gap;
        }
      }
      y += 8;
    };
    const exampleColumns = names.map((name, example) => [example, selectedLayer, name]);
    appendGrid(`Block ${selectedLayer}: ${MEASURE_LABELS[measureSelect.value]}`, [null, ...conditions], totalWidth < 500 ? 70 : 100, exampleColumns);
    const layerColumns = Array.from({ length: layerCount }, (_, layer) => [selectedExample, layer, String(layer)]);
    appendGrid(`Every block of ${truncateName(names[selectedExample], Math.floor(totalWidth / 8) - 15)}`, conditions, 70, layerColumns);
    const outlierKey = [
      createSvgElement("rect", { x: 236, y: y + 19, width: 12, height: 12, fill: colors.image.at(-1)[1], stroke: colors.outline, "stroke-width": 2 }),
      createLabel(254, y + 29, "outlier"),
    ];
    const svg = createSvg(Math.max(totalWidth, 300), y + COLOR_KEY_HEIGHT, ...nodes, createKey(scale, y), ...outlierKey);
    view.replaceChildren(Object.assign(svg, { tabIndex: 0, ariaLabel: "Patch maps. The arrow keys read a patch.", onkeydown: moveSelectedPatch }));
  }

  function renderText(layer, example) {
    const [scale, outlierMask] = [createScale(), getTokenValues(conditions[0].outlier, example, layer)];
    const spans = computeColors(scale, conditions[0], example, layer).map((color, position) => {
      const select = () => selectToken(conditions[0], example, layer, position);
      const properties = { className: outlierMask[position] ? "target" : "", style: getCssColors(color), onpointerenter: select, onfocus: select };
      return createElement("span", properties, tokens[example][position]);
    });
    enableArrowKeys(spans);
    view.replaceChildren(createElement("div", { className: "tokens" }, ...spans), createSvg(230, COLOR_KEY_HEIGHT, createKey(scale, 0)));
  }

  function selectTile(example, layer) {
    [exampleSelect.selectedIndex, layerSlider.value] = [example, layer];
    update();
  }

  function renderView() {
    layerOutput.value = layerSlider.value;
    (images ? renderImages : renderText)(Number(layerSlider.value), exampleSelect.selectedIndex);
    showTokenSummary(exampleSelect.selectedIndex, Number(layerSlider.value));
  }

  const describeView = () => {
    const subject = `${MEASURE_LABELS[measureSelect.value]}, block ${layerSlider.value}`;
    return { title: `Patches in ${element.closest("main").dataset.model}: ${subject}`, name: subject };
  };
  if (images) controls.append(createSaveButton(element, describeView));
  restoreControls(element);
  renderResponsively(element, renderView);
  handleSelections(element, (selection) => "layer" in selection, ({ layer }) => selectTile(exampleSelect.selectedIndex, layer));
};
