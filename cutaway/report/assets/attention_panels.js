// Draws attention maps side by side: query-by-key matrices for a text, or one query's patch maps for an image.
// Each function takes a `view` from `createAttentionViewer`, and returns the `svg` and `showQuery(row)`.
const PANEL_GAP = 14, PANEL_TITLE_HEIGHT = 22, MIN_LABEL_PITCH = 10.5;

/** Returns the number of columns, at least `minWidth` wide, that spreads `count` panels evenly over the rows. */
function countPanelColumns(count, width, minWidth) {
  const maxColumnCount = Math.max(Math.floor((width + PANEL_GAP) / (minWidth + PANEL_GAP)), 1);
  return Math.ceil(count / Math.ceil(count / maxColumnCount));
}

/** Lays out `panels` in rows, with a color key below them unless `view.hasKey` is false. */
function arrangePanels(view, panels, columnCount, panelWidth, panelHeight) {
  panels.forEach((panel, index) => {
    const [x, y] = [(index % columnCount) * (panelWidth + PANEL_GAP), Math.floor(index / columnCount) * (panelHeight + 6)];
    panel.setAttribute("transform", `translate(${x + 1} ${y})`);
  });
  const height = Math.ceil(panels.length / columnCount) * (panelHeight + 6);
  const key = view.hasKey === false ? [] : [createColorKey(view.scale, "attention", 0, height - 4)];
  return createSvg(view.width, height + key.length * COLOR_KEY_HEIGHT, ...panels, ...key);
}

function encodeMatrix({ input, scale, getWeights }, head) {
  const colors = input.queries.flatMap((_, row) => getWeights(head, row).map((weight) => (weight === null ? null : scale.getColor(weight))));
  return encodePixels(colors, input.keyCount);
}

/** Returns the axis labels of a matrix that has `width` pixels, and the `margin` that they need. Each is [position, text, offset]. */
function layOutMatrixLabels(tokens, width) {
  for (const [laneCount, maxLength] of [[1, 12], [2, 6]]) {
    const texts = tokens.map((token) => truncateText(formatToken(token).trim() || "␣", maxLength));
    const laneWidth = Math.max(...texts.map((text) => measureText(text, laneCount > 1 ? 10 : 11))) + 5, margin = laneCount * laneWidth + 20;
    if ((laneCount * (width - margin)) / tokens.length < MIN_LABEL_PITCH) continue;
    return { margin, fontSize: laneCount > 1 ? 10 : 11, labels: texts.map((text, position) => [position, text, (position % laneCount) * laneWidth]) };
  }
  const step = 10 * Math.ceil(tokens.length / 100);
  return { margin: 54, fontSize: 11, labels: tokens.flatMap((_, position) => (position % step ? [] : [[position, String(position), 0]])) };
}

function drawMatrices(view) {
  const { input, heads, width } = view, count = input.keyCount;
  const columnCount = countPanelColumns(heads.length, width - 2, Math.min(90 + MIN_LABEL_PITCH * count, 400));
  const availableWidth = Math.min((width - 2 + PANEL_GAP) / columnCount - PANEL_GAP, 640);
  const { margin, fontSize, labels } = layOutMatrixLabels(input.tokens, availableWidth - 6);
  const cellSize = Math.min((availableWidth - 6 - margin) / count, Math.max(24, 160 / count)), size = cellSize * count;
  const [top, bottom] = [PANEL_TITLE_HEIGHT + 4, PANEL_TITLE_HEIGHT + 4 + size], rowOutlines = [];
  const panels = heads.map((head) => {
    const image = createPixelImage({ class: "matrix-cells linked", href: encodeMatrix(view, head), x: margin, y: top, width: size, height: size });
    image.onpointermove = (event) => view.hoverCell(head, ...getPointerCell(event, image, count, count));
    image.onpointerleave = () => view.hoverCell();
    image.onclick = (event) => view.togglePin(getPointerCell(event, image, count, count)[0]);
    const getCellPath = (row, key) => `M${margin + key * cellSize} ${top + row * cellSize}h${cellSize}v${cellSize}h${-cellSize}z`;
    const targetPath = input.queries.flatMap((_, row) => view.getTargetMask(head, row).flatMap((isTarget, key) => (isTarget ? [getCellPath(row, key)] : [])));
    const overlayStyle = { fill: "none", "pointer-events": "none" };
    const secondStart = input.second_start * cellSize;
    const labelStyle = { "font-size": fontSize, "text-anchor": "end", fill: "#1c2430" };
    rowOutlines.push(createSvgElement("rect", { ...overlayStyle, x: margin, width: size, height: cellSize, stroke: "#1c2430" }));
    return createSvgElement(
      "g",
      { class: "matrix" },
      createLabel(margin, 16, view.titles[head], TITLE_STYLE),
      image,
      createSvgElement("path", { ...overlayStyle, d: targetPath.join(""), stroke: view.colors.target, "stroke-width": 0.8, opacity: Math.min(0.8, cellSize / 14) }),
      ...(secondStart ? [createSvgElement("path", { ...overlayStyle, d: `M${margin + secondStart} ${top}v${size}M${margin} ${top + secondStart}h${size}`, stroke: "#7b8594" })] : []),
      rowOutlines.at(-1),
      ...labels.flatMap(([position, text, offset]) => [
        createLabel(margin - 4 - offset, top + (position + 0.5) * cellSize + 3.5, text, { ...labelStyle, class: "query-label" }),
        createLabel(0, 3.5, text, { ...labelStyle, transform: `translate(${margin + (position + 0.5) * cellSize} ${bottom + 4 + offset}) rotate(-90)` }),
      ]),
      createLabel(0, 0, "query", { "text-anchor": "middle", transform: `translate(10 ${top + size / 2}) rotate(-90)` }),
      createLabel(margin + size / 2, bottom + margin - 4, "key", { "text-anchor": "middle" }),
    );
  });
  const showQuery = (row) => rowOutlines.forEach((outline) => outline.setAttribute("y", top + row * cellSize));
  return { svg: arrangePanels(view, panels, columnCount, margin + size + 6, bottom + margin), showQuery };
}

/** Draws unlabeled matrices, of which a click or the keyboard selects one. */
function drawMatrixThumbnails(view, selectedHead, selectHead) {
  const columnCount = countPanelColumns(view.heads.length, view.width - 4, 76);
  const size = Math.min((view.width - 4 + PANEL_GAP) / columnCount - PANEL_GAP, 150);
  const panels = view.heads.map((head) => {
    const bounds = { y: PANEL_TITLE_HEIGHT, width: size, height: size }, isSelected = head === selectedHead;
    const panel = createSvgElement(
      "g",
      { class: "thumbnail linked", role: "button", "aria-label": view.titles[head], "aria-pressed": isSelected },
      createLabel(0, 16, view.titles[head], isSelected ? { ...TITLE_STYLE, "font-size": 12 } : {}),
      createPixelImage({ ...bounds, href: encodeMatrix(view, head) }),
      createSvgElement("rect", { ...bounds, fill: "transparent", stroke: isSelected ? view.colors.target : "#e2e6eb", "stroke-width": isSelected ? 2 : 1 }),
    );
    return onActivate(panel, () => selectHead(head));
  });
  enableArrowKeys(panels, (index) => selectHead(view.heads[index]), view.heads.indexOf(selectedHead));
  return arrangePanels({ ...view, hasKey: false }, panels, columnCount, size, PANEL_TITLE_HEIGHT + size);
}

/** Draws the image, and beside it each head's opaque map, so that a color means the same weight on any image. */
function drawPatchMaps(view) {
  const { input, heads, width, scale } = view, { prefix, queries, grid: [rowCount, columnCount] } = input;
  const panelColumnCount = countPanelColumns(heads.length + 1, width - 4, heads.length > 4 ? 120 : 150);
  const panelWidth = Math.min((width - 4 + PANEL_GAP) / panelColumnCount - PANEL_GAP, 340, (340 * columnCount) / rowCount);
  const patchSize = panelWidth / columnCount, prefixSize = Math.min(14, panelWidth / prefix), top = PANEL_TITLE_HEIGHT;
  const bounds = { y: top, width: panelWidth, height: patchSize * rowCount }, prefixTop = top + bounds.height + 4;
  const getKeyPath = (key) =>
    key < prefix
      ? `M${key * prefixSize} ${prefixTop}h${prefixSize}v${prefixSize}h${-prefixSize}z`
      : `M${((key - prefix) % columnCount) * patchSize} ${top + Math.floor((key - prefix) / columnCount) * patchSize}h${patchSize}v${patchSize}h${-patchSize}z`;
  const getPatchCell = (key) => [Math.floor((key - prefix) / columnCount), (key - prefix) % columnCount];
  /** Returns the row of the stored query that is nearest to a patch, among those for which `isAllowed(row, column)`. */
  const findNearestRow = ([row, column], isAllowed = () => true) => {
    const distances = queries.map((key) => (key >= prefix && isAllowed(...getPatchCell(key)) ? Math.hypot(getPatchCell(key)[0] - row, getPatchCell(key)[1] - column) : Infinity));
    return distances.indexOf(Math.min(...distances, Number.MAX_VALUE));
  };
  const updates = [];
  const panels = [null, ...heads].map((head) => {
    const photograph = createSvgElement("image", { ...bounds, href: input.picture, preserveAspectRatio: "none" });
    const map = createPixelImage({ ...bounds, class: "patch-map", opacity: 1 - view.imageOpacity });
    const prefixCells = createPixelImage({ y: prefixTop, width: prefix * prefixSize, height: prefixSize });
    const createOutline = (stroke, strokeWidth) => createSvgElement("path", { fill: "none", stroke, "stroke-width": strokeWidth });
    const [targetOutline, ...queryOutlines] = [createOutline(view.colors.image_target, 1.3), createOutline("black", 3.5), createOutline("white", 1.5)];
    const pointerArea = createSvgElement("rect", { ...bounds, fill: "transparent", class: `linked ${head === null ? "photograph" : "patches"}` });
    const getCell = (event) => getPointerCell(event, pointerArea, rowCount, columnCount);
    pointerArea.onpointermove = (event) => {
      const [row, column] = getCell(event);
      view.hoverCell(head ?? heads[0], head === null ? findNearestRow([row, column]) : undefined, prefix + row * columnCount + column);
    };
    pointerArea.onpointerleave = () => view.hoverCell();
    pointerArea.onclick = (event) => view.togglePin(findNearestRow(getCell(event)));
    updates.push((row) => {
      queryOutlines.forEach((outline) => outline.setAttribute("d", head === null && queries[row] < prefix ? "" : getKeyPath(queries[row])));
      if (head === null) return;
      const colors = view.getWeights(head, row).map((weight) => (weight === null ? [255, 255, 255] : scale.getColor(weight)));
      map.setAttribute("href", encodePixels(colors.slice(prefix), columnCount));
      if (prefix) prefixCells.setAttribute("href", encodePixels(colors.slice(0, prefix), prefix));
      targetOutline.setAttribute("d", view.getTargetMask(head, row).map((isTarget, key) => (isTarget ? getKeyPath(key) : "")).join(""));
    });
    const title = createLabel(0, 16, head === null ? "image" : view.titles[head], { ...TITLE_STYLE, "font-size": 12 });
    return createSvgElement("g", {}, title, photograph, ...(head === null ? [] : [map, prefixCells, targetOutline]), ...queryOutlines, pointerArea);
  });
  const svg = arrangePanels(view, panels, panelColumnCount, panelWidth, prefixTop + (prefix ? prefixSize : 0));
  Object.assign(svg, { tabIndex: 0, ariaLabel: "Attention maps. The arrow keys move the query." });
  svg.onkeydown = (event) => {
    const [rowStep, columnStep] = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key] ?? [];
    if (rowStep === undefined) return;
    event.preventDefault();
    const query = queries[view.getQueryRow()], cell = getPatchCell(query);
    const isAhead = (row, column) => (row - cell[0]) * rowStep + (column - cell[1]) * columnStep > 0;
    const row = query < prefix ? findNearestRow([rowCount / 2, columnCount / 2]) : findNearestRow(cell, isAhead);
    if (row >= 0) view.pin(row);
  };
  return { svg, showQuery: (row) => updates.forEach((update) => update(row)) };
}
