// The attention viewer, which `plot_attention` and the report of `heads` share. It needs no plotly.
const MASKED_KEY_CODE = 255; // must equal MASKED_KEY_CODE in attention.py
const MAX_LABELED_PANELS = 4; // more heads of a text are drawn as thumbnails

/** Decodes the inputs of `build_attention_payload` in attention.py, in place. */
async function decodeAttentionInputs(inputs) {
  for (const input of inputs) input.codes = new Uint8Array(await decodeArray(input.codes));
}

/** Returns the attention weights of one head from the query in `row`. A masked key's is null. */
function getAttentionWeights({ codes, maxima, queries, keyCount }, head, row) {
  const start = (head * queries.length + row) * keyCount;
  return Array.from(codes.subarray(start, start + keyCount), (code) => (code === MASKED_KEY_CODE ? null : maxima[head] * (code / 254) ** 2));
}

/** Appends the controls for the color scale to `controls`, and returns a function that reads them. */
function appendColorControls(controls, { inputs, scale }, onchange) {
  const scaleSelect = appendSelect(controls, "Scale", ["linear", "logarithmic", "fitted to the maps"], onchange, ["linear", "log", "fit"]);
  const opacitySlider = createElement("input", { type: "range", name: "overlay", min: 0, max: 0.8, step: 0.1, value: 0, oninput: onchange });
  scaleSelect.value = scale;
  if (inputs[0].grid) controls.append(createElement("label", {}, "Image overlay", opacitySlider));
  return () => ({ scaleName: scaleSelect.value, imageOpacity: Number(opacitySlider.value) });
}

/**
 * Creates a viewer of several heads on one input. The caller places its elements `tokens` and `drawing`, and calls `render`.
 * `pinField` is the control that holds the position of the pinned query, or "". `onPin` is called when that changes.
 */
function createAttentionViewer({ titles, colors }, pinField, onPin) {
  const [strips, drawing] = [createElement("div"), createElement("div", { className: "drawing" })];
  const readout = createElement("p", { className: "caption readout", role: "status" });
  let settings, panels, scale, hover = {};
  const getWeights = (head, row) => getAttentionWeights(settings.input, head, row);
  const getPinnedRow = () => (pinField.value === "" ? -1 : settings.input.queries.indexOf(Number(pinField.value)));
  const getQueryRow = () => (getPinnedRow() >= 0 ? getPinnedRow() : (hover.row ?? settings.defaultRow));
  const getTargetMask = (head, row) => {
    const weights = getWeights(head, row);
    return (settings.getTargetMask?.(row) ?? []).map((isTarget, key) => Boolean(isTarget) && weights[key] !== null);
  };
  const describeToken = (key) => {
    const { tokens, grid, prefix } = settings.input;
    if (!grid) return `“${formatToken(tokens[key]).trim() || "␣"}” (position ${key})`;
    return key < prefix ? tokens[key].replace(/^(?=.*token$|added register$)/, "the ") : `the patch at row ${Math.floor((key - prefix) / grid[1])}, column ${(key - prefix) % grid[1]}`;
  };

  function pin(row) {
    pinField.value = settings.input.queries[row] ?? "";
    showQuery();
    onPin();
  }
  const togglePin = (row) => pin(row === getPinnedRow() ? -1 : row);

  function hoverCell(head, row, key) {
    hover = { head, row, key };
    showQuery();
  }

  /** Returns the one color scale of all `comparedHeads` on all `comparedInputs`. On an image, "fit" spans the patches of one query. */
  function createScale() {
    const { input, scaleName, heads, comparedHeads = heads, comparedInputs = [input] } = settings, stops = input.grid ? colors.image : colors.text;
    if (scaleName === "log") return createLogAttentionScale(stops, Math.max(...comparedInputs.map(({ keyCount }) => keyCount)));
    if (scaleName === "linear") return createLinearAttentionScale(stops, 1);
    let maxWeight = 1e-6;
    for (const other of comparedInputs) {
      const rows = input.grid ? [getQueryRow()] : other.queries.keys();
      for (const row of rows) for (const head of comparedHeads) maxWeight = Math.max(maxWeight, ...getAttentionWeights(other, head, row).slice(other.prefix ?? 0));
    }
    return createLinearAttentionScale(stops, maxWeight);
  }

  function describeQuery(row) {
    const { input, heads } = settings, query = describeToken(input.queries[row]);
    if (hover.key !== undefined && !(input.grid && hover.row !== undefined)) {
      const cellRow = hover.row ?? row, weight = getWeights(hover.head, cellRow)[hover.key];
      return `${titles[hover.head]}: ${describeToken(input.queries[cellRow])} → ${describeToken(hover.key)}: ${weight === null ? "masked" : formatPercent(weight)}.`;
    }
    const sentences = heads.slice(0, 2).map((head) => {
      const weights = getWeights(head, row), key = weights.indexOf(Math.max(...weights));
      return key < 0 ? `${titles[head]} masks every key` : `${titles[head]} attends most to ${describeToken(key)}, with ${formatPercent(weights[key])}`;
    });
    const targetMask = getTargetMask(heads[0], row), targetWeight = getWeights(heads[0], row).reduce((sum, weight, key) => sum + (targetMask[key] ? weight : 0), 0);
    if (settings.getTargetMask) sentences.unshift(targetMask.some(Boolean) ? `${formatPercent(Math.min(1, targetWeight))} goes to the targets` : "this pattern has no target");
    const pinHint = getPinnedRow() >= 0 ? "Pinned: click it again to release it." : "A click pins a query.";
    return `From ${query}, ${sentences.join("; ")}. ${pinHint}`;
  }

  /** Shades the tokens and the maps by the attention weights of the current query. */
  function showQuery() {
    const { input, heads } = settings, row = getQueryRow();
    if (input.grid && settings.scaleName === "fit") {
      Object.assign(scale, createScale());
      const key = drawing.querySelector(".color-key");
      key.replaceChildren(...createColorKey(scale, "attention", 0, 0).children);
    }
    [...strips.children].forEach((strip, index) => {
      const [weights, targetMask] = [getWeights(heads[index], row), getTargetMask(heads[index], row)];
      strip.querySelectorAll("span").forEach((span, key) => {
        const isQuery = key === input.queries[row], isShaded = weights[key] !== null && (!input.grid || heads.length === 1);
        span.className = isQuery ? "query" : targetMask[key] ? "target" : weights[key] === null ? "masked" : "";
        span.style.cssText = isShaded ? getCssColors(scale.getColor(weights[key])) : "";
        span.title = isShaded ? formatPercent(weights[key]) : weights[key] === null ? "masked" : "";
        span.ariaPressed = isQuery && getPinnedRow() >= 0;
      });
    });
    panels.showQuery(row);
    readout.textContent = describeQuery(row);
    readout.style.minHeight = `${readout.offsetHeight}px`; // if it shrank, the maps would move under the pointer
  }

  /** Creates the tokens of a text, or those of an image that are not patches. Either is a prefix of the stored queries. */
  function createStrip(label) {
    const spans = settings.input.tokens.map((token, row) => {
      const handlers = { onpointerenter: () => hoverCell(undefined, row), onpointerleave: () => hoverCell() };
      return onActivate(createElement("span", { role: "button", ...handlers }, formatToken(token)), () => togglePin(row));
    });
    enableArrowKeys(spans, pin, Math.min(getQueryRow(), spans.length - 1));
    return createElement("div", { className: "tokens" }, ...(label ? [createElement("b", {}, label)] : []), ...spans);
  }

  /**
   * Draws the `heads` (indices into `titles`) of `input`, at the query in `defaultRow` unless one is pinned. `scaleName` and
   * `imageOpacity` come from `appendColorControls`. The optional `getTargetMask(row)` returns the keys to outline.
   */
  function render(newSettings) {
    [settings, hover, readout.style.minHeight] = [newSettings, {}, ""];
    const { input, heads, imageOpacity } = settings;
    scale = createScale();
    const view = { input, heads, titles, colors, scale, imageOpacity, width: getWidth(drawing), getWeights, getTargetMask, getQueryRow, hoverCell, pin, togglePin };
    panels = (input.grid ? drawPatchMaps : drawMatrices)(view);
    drawing.replaceChildren(panels.svg);
    strips.replaceChildren(...(input.grid || heads.length === 1 ? [createStrip("")] : heads.map((head) => createStrip(titles[head]))));
    showQuery();
    return view;
  }

  const getQueryCaption = () => (settings.input.grid ? ` from ${describeToken(settings.input.queries[getQueryRow()])}` : "");
  return { tokens: createElement("div", {}, strips, readout), drawing, render, getQueryCaption };
}

// Shows chosen heads side by side, or a layer as thumbnails. Up to two inputs are shown together.
widgets.attention_view = async (element, payload) => {
  const { inputs, titles, layers, query } = payload;
  await decodeAttentionInputs(inputs);
  const controls = createElement("div", { className: "controls" });
  const update = () => (render(), saveControls(element));
  const headIndices = [...titles.keys()], layerChoices = [...new Set(layers)];
  const layerSelect = payload.isGroupedByLayer ? appendSelect(controls, "Layer", layerChoices, update) : null;
  const inputSelect = inputs.length > 2 ? appendSelect(controls, "Input", inputs.map(({ name }) => truncateText(name, 44)), update, [...inputs.keys()]) : null;
  const readColorControls = appendColorControls(controls, payload, update);
  const createField = (name, value) => controls.appendChild(createElement("input", { type: "hidden", name, value }));
  const thumbnailField = createField("thumbnail", "");
  const getHeads = () => headIndices.filter((head) => !layerSelect || layers[head] === layerChoices[layerSelect.selectedIndex]);

  const slots = (inputSelect ? [inputs[0]] : inputs).map((_, index) => {
    const viewer = createAttentionViewer(payload, createField(`query${index || ""}`, query ?? ""), () => saveControls(element));
    return { viewer, caption: createElement("p", { className: "summary" }), thumbnails: createElement("div", { className: "drawing" }) };
  });
  const describeView = () => {
    const heads = getHeads(), subject = layerSelect ? `layer ${layerSelect.value}` : heads.length > MAX_LABELED_PANELS ? `${heads.length} heads` : heads.map((head) => titles[head]).join(", ");
    return { title: `Attention${slots.length > 1 ? "" : slots[0].viewer.getQueryCaption()} in ${element.closest("main").dataset.model}: ${subject}`, name: `attention ${subject}` };
  };
  controls.append(createSaveButton(element, describeView));
  element.append(controls, ...slots.flatMap(({ viewer, caption, thumbnails }) => [caption, thumbnails, viewer.tokens, viewer.drawing]));

  function render() {
    const comparedHeads = getHeads(), comparedInputs = inputSelect ? [inputs[inputSelect.selectedIndex]] : inputs;
    slots.forEach(({ viewer, caption, thumbnails }, index) => {
      const input = comparedInputs[index], hasThumbnails = !input.grid && comparedHeads.length > MAX_LABELED_PANELS;
      const selectedHead = comparedHeads[Number(thumbnailField.value)] ?? comparedHeads[0];
      const heads = hasThumbnails ? [selectedHead] : comparedHeads, defaultRow = input.grid ? 0 : input.queries.length - 1;
      caption.replaceChildren(...(slots.length > 1 ? [createElement("b", {}, input.name)] : []));
      const view = viewer.render({ input, heads, comparedHeads, comparedInputs, defaultRow, ...readColorControls() });
      const selectHead = (head) => {
        thumbnailField.value = comparedHeads.indexOf(head);
        update();
        thumbnails.querySelector("[aria-pressed=true]").focus({ preventScroll: true });
      };
      thumbnails.replaceChildren(...(hasThumbnails ? [drawMatrixThumbnails({ ...view, heads: comparedHeads }, selectedHead, selectHead)] : []));
    });
  }

  restoreControls(element);
  renderResponsively(element, render);
  const findHead = ({ layer, head }) => titles.indexOf(`head ${layer}.${head}`);
  handleSelections(element, (selection) => findHead(selection) >= 0, ({ layer, head }) => {
    if (layerSelect) layerSelect.value = layer;
    thumbnailField.value = getHeads().indexOf(findHead({ layer, head }));
    update();
  });
};
