// The top-activating examples of any channel: images with the crop's box and the activation map, or shaded text spans.
widgets.features = async (element, { layers, catalog }) => {
  const PAGE_SIZE = 9, THUMBNAIL_SIZE = 112;
  const ORDER_LABELS = { featured: "featured", index: "all, by index", peak: "all, by peak", purity: "all, by purity", active: "all, by fraction active" };
  const hits = { activation: new Float32Array(await decodeArray(catalog.activation)) };
  for (const [name, text] of Object.entries(catalog.integers)) hits[name] = new Int32Array(await decodeArray(text));
  const levels = catalog.levels && new Uint8Array(await decodeArray(catalog.levels));
  for (const layer of layers) {
    for (const name of ["peak", "purity", "active"]) layer[name] = new Float32Array(await decodeArray(layer[name]));
    layer.featured = new Map(layer.featured);
  }

  /** Returns the catalog's hit in `row`, in the form of a featured channel's example. */
  function readHit(row) {
    const [activation, input] = [hits.activation[row], hits.input[row]], name = catalog.names[input] ?? `input ${input}`;
    if (!levels) return { activation, name, thumbnail: catalog.thumbnails[input], box: ["left", "top", "right", "bottom"].map((edge) => hits[edge][row]) };
    const spanLength = levels.length / hits.input.length;
    const cells = Array.from({ length: spanLength }, (_, offset) => row * spanLength + offset).filter((cell) => hits.tokens[cell] >= 0);
    const tokens = cells.map((cell) => catalog.vocabulary[hits.tokens[cell]]);
    return { activation, name, tokens, values: cells.map((cell) => (activation * levels[cell]) / 255), peak: cells.indexOf(row * spanLength + catalog.peak) };
  }

  const listExamples = (layer, channel) =>
    layer.featured.get(channel) ?? [...hits.input.keys()].filter((row) => hits.channel[row] === channel && hits.layer[row] === layer.index).map(readHit);
  const createActivationLabel = (example) => createElement("small", {}, example.activation.toPrecision(3));

  function createPicture({ map, thumbnail, box, name }) {
    if (map) return createElement("img", { src: map, alt: name });
    if (!thumbnail) return createElement("div", { className: "name" }, name);
    const scale = THUMBNAIL_SIZE / Math.max(...catalog.imageSize);
    const [[width, height], [left, top, right, bottom]] = [catalog.imageSize, box].map((values) => values.map((value) => value * scale));
    const createBox = (stroke, strokeWidth) => createSvgElement("rect", { x: left, y: top, width: right - left, height: bottom - top, fill: "none", stroke, "stroke-width": strokeWidth });
    return createSvg(width, height, createSvgElement("image", { href: thumbnail, width, height }), createBox("black", 3), createBox("white", 1.2));
  }

  const createImageExample = (example) => createElement("figure", { title: example.name }, createPicture(example), createActivationLabel(example));

  const createTextExample = (example, maxActivation) => {
    const spans = example.tokens.map((token, position) => {
      const style = `background: rgb(230 159 0 / ${maxActivation > 0 ? (0.85 * Math.max(example.values[position], 0)) / maxActivation : 0})`;
      const properties = { style, className: position === example.peak ? "peak" : "", title: `activation ${example.values[position].toPrecision(2)}` };
      return createElement("span", properties, formatToken(token));
    });
    return createElement("p", { title: example.name }, createActivationLabel(example), ...spans);
  };

  function createChannel(layer, channel) {
    const examples = listExamples(layer, channel), purity = layer.purity[channel];
    const items = examples.map((example) => (levels ? createTextExample(example, examples[0].activation) : createImageExample(example)));
    const statistics = examples.length ? `active ${formatPercent(layer.active[channel])}${isNaN(purity) ? "" : `, purity ${formatPercent(purity)}`}` : "no finite activation";
    const heading = [createElement("b", {}, `${layer.unit} ${channel}`), createElement("small", {}, statistics)];
    return createElement("div", { className: "channel" }, ...heading, createElement("div", {}, ...items));
  }

  /** Returns the channels of `layer` in the selected order. Missing values come last. */
  function listChannels(layer) {
    if (orderSelect.value === "featured") return [...layer.featured.keys()];
    const getKey = (channel) => (orderSelect.value === "index" ? -channel : isNaN(layer[orderSelect.value][channel]) ? -1e30 : layer[orderSelect.value][channel]);
    return [...layer.peak.keys()].sort((a, b) => getKey(b) - getKey(a));
  }

  function render() {
    const layer = layers[layerSelect.selectedIndex], channels = listChannels(layer);
    const pageSize = orderSelect.value === "featured" ? Math.max(channels.length, 1) : PAGE_SIZE;
    [pageInput.max, channelInput.max] = [Math.max(Math.ceil(channels.length / pageSize), 1), layer.peak.length - 1];
    pageCount.value = `of ${pageInput.max}`;
    const start = (Math.min(Math.max(Math.floor(pageInput.value), 1), pageInput.max) - 1) * pageSize;
    body.className = levels ? "panes" : "";
    if (!channelInput.validity.valid) return body.replaceChildren(`The ${layer.unit}s of ${layer.name} are 0 to ${channelInput.max}.`);
    const shownChannels = channelInput.value === "" ? channels.slice(start, start + pageSize) : [Number(channelInput.value)];
    body.replaceChildren(...shownChannels.map((channel) => createChannel(layer, channel)));
  }

  const [controls, body, pageCount] = [createElement("div", { className: "controls" }), createElement("div"), createElement("output")];
  const update = () => (render(), saveControls(element));
  const showList = () => ((channelInput.value = ""), update());
  const layerSelect = appendSelect(controls, "Layer", layers.map(({ name }) => name), update, layers.map(({ index }) => index));
  const orderSelect = appendSelect(controls, "Channels", Object.values(ORDER_LABELS), () => ((pageInput.value = 1), showList()), Object.keys(ORDER_LABELS));
  const pageInput = createElement("input", { type: "number", name: "page", min: 1, value: 1, oninput: showList });
  const channelInput = createElement("input", { type: "number", name: "channel", min: 0, oninput: update });
  controls.append(createElement("label", {}, "Page", pageInput, pageCount), createElement("label", {}, "Index", channelInput));
  layerSelect.selectedIndex = layers.length >> 1;
  element.append(controls, body);
  restoreControls(element);
  render();
  handleSelections(element, (selection) => "layer" in selection, ({ layer, channel = "" }) => {
    [layerSelect.value, channelInput.value] = [layer, channel];
    update();
  });
};
