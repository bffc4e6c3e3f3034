// The attention viewer of `heads`: a heatmap of one pattern's scores selects the head, and the pattern's targets are outlined.
widgets.head_scores = async (element, payload) => {
  const { inputs, targets: encodedTargets, patterns, descriptions, heads, scores, charts } = payload;
  if (!inputs.length) return element.append("No example was saved for this input type.");
  await decodeAttentionInputs(inputs);
  const targets = await Promise.all(encodedTargets.map(async (text) => new Uint8Array(await decodeArray(text))));

  const controls = createElement("div", { className: "controls" });
  const update = () => (saveControls(element), render());
  const patternSelect = appendSelect(controls, "Pattern", charts.map(([name]) => name), update);
  const headSelect = appendSelect(controls, "Head", heads.map((pair) => pair.join(".")), update);
  controls.append(createElement("button", { onclick: () => (selectTopHead(), update()) }, "Top head"));
  const pinField = controls.appendChild(createElement("input", { type: "hidden", name: "query" }));
  const inputNames = inputs.map(({ name }) => truncateText(name, 36));
  const inputSelect = appendSelect(controls, "Input", inputNames, () => ((pinField.value = ""), update()), [...inputs.keys()]);
  const readColorControls = appendColorControls(controls, payload, update);
  const viewer = createAttentionViewer(payload, pinField, () => saveControls(element));
  const describeView = () => ({
    title: `Attention of head ${headSelect.value}${viewer.getQueryCaption()} in ${element.closest("main").dataset.model}`,
    name: `attention head ${headSelect.value} input ${inputSelect.value}`,
  });
  controls.append(createSaveButton(element, describeView));
  const [scoreMap, headSummary] = [createElement("div"), createElement("p", { className: "summary" })];
  const panes = [createElement("div", {}, scoreMap, headSummary), createElement("div", {}, viewer.drawing)];
  panes[inputs[0].grid ? 1 : 0].append(viewer.tokens);
  element.append(controls, createElement("div", { className: "panes" }, ...panes));

  const getInput = () => inputs[inputSelect.selectedIndex];
  const getPatternIndex = () => patterns.indexOf(patternSelect.value);
  const getTargetMask = (row) => {
    const { queries, keyCount } = getInput(), start = (getPatternIndex() * queries.length + row) * keyCount;
    return Array.from(targets[inputSelect.selectedIndex].subarray(start, start + keyCount));
  };

  function selectTopHead() {
    const headScores = scores.map((row) => row[getPatternIndex()][0] ?? -1);
    headSelect.selectedIndex = headScores.indexOf(Math.max(...headScores));
  }

  function selectHead({ layer, head, pattern }) {
    const index = heads.findIndex((pair) => pair[0] === layer && pair[1] === head);
    if (index >= 0) headSelect.selectedIndex = index;
    if (charts.some(([name]) => name === pattern)) patternSelect.value = pattern;
    return update();
  }

  /** Returns the row of the query whose attention on the targets is the median, among the queries that have a target. */
  function findTypicalRow() {
    const candidates = getInput().queries.flatMap((_, row) => {
      const targetMask = getTargetMask(row);
      const weights = getAttentionWeights(getInput(), headSelect.selectedIndex, row).filter((weight, key) => targetMask[key] && weight !== null);
      return weights.length ? [[row, weights.reduce((sum, weight) => sum + weight)]] : [];
    });
    return candidates.sort((a, b) => a[1] - b[1])[candidates.length >> 1]?.[0] ?? 0;
  }

  function render() {
    const [layer, head] = heads[headSelect.selectedIndex];
    const [score, low, high, chance] = scores[headSelect.selectedIndex][getPatternIndex()];
    const interval = low === null ? "" : ` (${formatPercent(low)} to ${formatPercent(high)})`;
    const { length, keyCount } = getInput();
    headSummary.replaceChildren(
      createElement("b", {}, `Head ${layer}.${head}`),
      score === null
        ? " has no score for this pattern."
        : ` puts ${formatPercent(score)}${interval} on ${descriptions[getPatternIndex()]}; chance is ${formatPercent(chance)}.`,
      length > keyCount ? ` The first ${keyCount} of ${length} tokens are shown.` : "",
    );
    viewer.render({ input: getInput(), heads: [headSelect.selectedIndex], defaultRow: findTypicalRow(), getTargetMask, ...readColorControls() });
    const { data, layout } = structuredClone(charts[patternSelect.selectedIndex][1]);
    const outline = { type: "rect", x0: head - 0.5, x1: head + 0.5, y0: layer - 0.5, y1: layer + 0.5, line: { color: payload.colors.target, width: 3 } };
    return renderPlot(scoreMap, data, { ...layout, shapes: [outline] }, `${patternSelect.value} scores`);
  }

  restoreControls(element); // the pattern determines the top head, which is only the default
  selectTopHead();
  restoreControls(element);
  await renderResponsively(element, render);
  scoreMap.classList.add("linked");
  scoreMap.on("plotly_click", ({ points: [{ x, y }] }) => selectHead({ layer: y, head: x }));
  handleSelections(element, (selection) => "layer" in selection && "head" in selection, selectHead);
};
