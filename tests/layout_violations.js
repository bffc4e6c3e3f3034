// Returns a message for each violation of the report layout rules on the current page.
() => {
  const violations = [];
  const getBounds = (element) => element.getBoundingClientRect();
  const findVisibleTexts = (root, selector) => [...root.querySelectorAll(selector)].filter((element) => element.textContent.trim() && getBounds(element).width);
  const hasOverlap = (a, b) => Math.min(a.right, b.right) > Math.max(a.left, b.left) && Math.min(a.bottom, b.bottom) > Math.max(a.top, b.top);

  function measureText(element) {
    const { a, b } = element.getScreenCTM(), { left, right, top, bottom } = getBounds(element);
    const fontSize = parseFloat(getComputedStyle(element).fontSize) * Math.hypot(a, b), isVertical = Math.abs(a) < 0.01;
    // A line box includes padding above and below its glyphs.
    const [insetX, insetY] = isVertical ? [fontSize / 4, 0.5] : [0.5, fontSize / 4];
    const bounds = { left: left + insetX, right: right - insetX, top: top + insetY, bottom: bottom - insetY };
    return { content: element.textContent, fontSize, bounds, isDiagonal: !isVertical && Math.abs(b) > 0.01 };
  }

  if (document.documentElement.scrollWidth > innerWidth) violations.push("the page overflows horizontally");
  for (const figure of document.querySelectorAll(".js-plotly-plot, .drawing > svg")) {
    const addViolation = (message) => violations.push(`${figure.dataset.name ?? "a widget"}: ${message}`);
    const frame = getBounds(figure.querySelector(".main-svg") ?? figure);
    const texts = findVisibleTexts(figure, "text").map(measureText);
    texts.forEach(({ content, fontSize, bounds, isDiagonal }, index) => {
      if (Math.max(frame.left - bounds.left, bounds.right - frame.right, frame.top - bounds.top, bounds.bottom - frame.bottom) > 0) addViolation(`"${content}" is clipped`);
      if (fontSize < 9.5) addViolation(`"${content}" is too small`);
      const overlapping = texts.slice(0, index).find((other) => !(isDiagonal && other.isDiagonal) && hasOverlap(bounds, other.bounds));
      if (overlapping) addViolation(`"${content}" overlaps "${overlapping.content}"`);
    });
    if (!figure.data || figure.data.some(({ type }) => type === "image" || type === "surface")) continue;
    for (const axis of "xy") if (figure.layout[`${axis}axis`].visible !== false && !findVisibleTexts(figure, `.${axis}title`).length) addViolation(`the ${axis} axis has no title`);
    if (figure.querySelector(".colorbar") && !findVisibleTexts(figure, ".cbtitle text").length) addViolation("the colorbar has no title");
    const plotArea = getBounds(figure.querySelector(".nsewdrag"));
    if (Math.min(plotArea.width, plotArea.height) < 100) addViolation(`the plot area is only ${plotArea.width} by ${plotArea.height} pixels`);
  }
  return violations;
}
