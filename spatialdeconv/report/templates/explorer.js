// The interactive map. report/explorer.py defines the data. User text enters the DOM through textContent only.
const MISSING_CODE = 255;
const PIXEL_RATIO = 2; // marks are filled without antialiasing, so the canvas is supersampled
const MAX_TOOLTIP_TYPES = 6;
const MAX_MARK_PIXELS = 120;

const getElement = (id) => document.getElementById(id);
const metadata = JSON.parse(getElement("explorer-metadata").textContent);
const { markCount, markSize, types, levels } = metadata;
const canvas = getElement("canvas");
const tooltip = getElement("tooltip");
const layerSelect = getElement("layer");
const images = [...document.querySelectorAll("#explorer .tissue")];

async function decodeArrays() {
  const text = atob(getElement("explorer-payload").textContent);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  const buffer = await new Response(stream).arrayBuffer();
  const entries = Object.entries(metadata.arrays);
  return Object.fromEntries(entries.map(([name, [offset, length]]) => [name, new Uint8Array(buffer, offset, length)]));
}

const [arrays] = await Promise.all([decodeArrays(), ...images.map((image) => image.decode())]);
const toFloats = (bytes) => new Float32Array(bytes.buffer, bytes.byteOffset, bytes.length / 4);
const centers = toFloats(arrays.centers);
const spotNames = arrays.names && new TextDecoder().decode(arrays.names).split("\0");
const markCanvas = document.createElement("canvas");
const markColors = new Uint32Array(markCount);
const view = { x: 0, y: 0, scale: 1, fitScale: 1 }; // the center in layout units, and CSS pixels per unit
let markPixels;
let highlightedCode = null;
let isDrawPending = false;

function createElement(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function createSwatch(color) {
  const swatch = createElement("i");
  swatch.style.background = color;
  return swatch;
}

const parseColor = (color) => [1, 3, 5].map((start) => parseInt(color.slice(start, start + 2), 16));
const packColor = ([red, green, blue], alpha = 255) => (alpha << 24) | (blue << 16) | (green << 8) | red;
const decodeProportion = (code) => (code / levels) ** 2;
const decodeScore = ({ range: [low, high] }, code) => low + ((high - low) * code) / (MISSING_CODE - 1);
const formatPercent = (value) => (100 * value).toFixed(value > 0 && value < 0.0995 ? 1 : 0);
const formatScore = (layer, value) => (layer.isFraction ? `${formatPercent(value)}%` : value.toFixed(2));
const getEstimate = () => document.querySelector("#estimates input:checked").value;

function interpolateColor(colormap, fraction) {
  const offset = Math.min(Math.max(fraction, 0), 1) * (colormap.length - 1);
  const index = Math.min(Math.floor(offset), colormap.length - 2);
  const [start, end] = [colormap[index], colormap[index + 1]].map(parseColor);
  return start.map((channel, axis) => Math.round(channel + (end[axis] - channel) * (offset - index)));
}

function computeDominantCodes(proportions) {
  const codes = new Int16Array(markCount);
  const maxima = proportions.slice(0, markCount);
  for (let type = 1; type < types.length; type++) {
    for (let mark = 0, index = type * markCount; mark < markCount; mark++, index++) {
      if (proportions[index] > maxima[mark]) {
        maxima[mark] = proportions[index];
        codes[mark] = type;
      }
    }
  }
  return codes.map((code, mark) => (maxima[mark] === MISSING_CODE ? -1 : code));
}

// Returns the code of each mark, and either categories (names, colors) or a scale (colormap, limits, decode).
function getLayer() {
  const proportions = arrays[getEstimate()];
  const [kind, index] = layerSelect.value.split(":");
  if (kind === "dominant") {
    const [names, colors] = ["name", "color"].map((key) => types.map((type) => type[key]));
    return { title: "Dominant type", codes: computeDominantCodes(proportions), names, colors, isDominant: true };
  }
  if (kind === "type") {
    const codes = proportions.subarray(index * markCount, (Number(index) + 1) * markCount);
    const { name, limits } = types[index];
    const colormap = metadata.colormaps.proportion;
    return { title: name, codes, limits, colormap, decode: decodeProportion, isFraction: true };
  }
  const layer = metadata.layers[index];
  const decode = (code) => decodeScore(layer, code);
  return { ...layer, codes: arrays[layer.key], colormap: metadata.colormaps.error, decode };
}

function updateColors(layer) {
  const missingColor = parseColor(metadata.missingColor);
  const [low, high] = layer.limits ?? [];
  const getAlpha = (code) => (highlightedCode === null || code === highlightedCode ? 255 : 28);
  const palette = layer.names
    ? layer.colors.map((color, code) => packColor(parseColor(color), getAlpha(code)))
    : Array.from({ length: MISSING_CODE }, (_, code) =>
        packColor(interpolateColor(layer.colormap, (layer.decode(code) - low) / (high - low))));
  const packedMissing = packColor(missingColor, getAlpha(-1));
  for (let mark = 0; mark < markCount; mark++) markColors[mark] = palette[layer.codes[mark]] ?? packedMissing;
  requestDraw();
}

function bindHighlight(element, layer, code) {
  const setHighlight = (value) => () => {
    highlightedCode = value;
    updateColors(layer);
  };
  element.onpointerenter = element.onfocus = setHighlight(code);
  element.onpointerleave = element.onblur = setHighlight(null);
}

function updateLayer() {
  const layer = getLayer();
  const key = getElement("key");
  highlightedCode = null;
  key.replaceChildren(createElement("h3", layer.title));
  if (!layer.names) {
    const scale = createElement("div", "", "legend");
    const ramp = createSwatch(`linear-gradient(to right, ${layer.colormap})`);
    ramp.className = "ramp";
    scale.append(String(layer.limits[0]), ramp, formatScore(layer, layer.limits[1]));
    key.append(scale);
  } else if (layer.isDominant) {
    key.append(createElement("p", "Point at a type to isolate it; click it for its proportions.", "note"));
  } else {
    layer.names.forEach((name, code) => {
      const entry = createElement("button", "", "entry");
      entry.append(createSwatch(layer.colors[code]), createElement("span", name));
      bindHighlight(entry, layer, code);
      key.append(entry);
    });
  }
  for (const [index, button] of typeButtons) {
    button.setAttribute("aria-pressed", layerSelect.value === `type:${index}`);
    button.firstChild.hidden = Boolean(layer.names) && !layer.isDominant; // its color would denote another category
    bindHighlight(button, layer, layer.isDominant ? index : null);
  }
  updateColors(layer);
}

function requestDraw() {
  if (!isDrawPending) requestAnimationFrame(drawMap);
  isDrawPending = true;
}

function fillMarks(scale, left, top) {
  const { width, height } = canvas;
  const pixels = new Uint32Array(markPixels.data.buffer).fill(0);
  const radius = Math.max((markSize * scale) / 2, 0.75);
  const isSquare = metadata.isSquare || radius < 2;
  const extent = isSquare ? radius + 0.25 : radius; // the overlap closes gaps that rounding would leave
  for (let mark = 0; mark < markCount; mark++) {
    const x = centers[mark] * scale + left;
    const y = centers[markCount + mark] * scale + top;
    if (x < -extent || x > width + extent || y < -extent || y > height + extent) continue;
    const color = markColors[mark];
    const endRow = Math.min(Math.round(y + extent), height);
    for (let row = Math.max(Math.round(y - extent), 0); row < endRow; row++) {
      const halfWidth = isSquare ? extent : Math.sqrt(Math.max(extent ** 2 - (row + 0.5 - y) ** 2, 0));
      const end = row * width + Math.min(Math.round(x + halfWidth), width);
      for (let index = row * width + Math.max(Math.round(x - halfWidth), 0); index < end; index++) pixels[index] = color;
    }
  }
  markCanvas.getContext("2d").putImageData(markPixels, 0, 0);
}

function drawMap() {
  isDrawPending = false;
  if (!markPixels) return;
  const context = canvas.getContext("2d");
  const scale = view.scale * PIXEL_RATIO;
  const left = canvas.width / 2 - view.x * scale;
  const top = canvas.height / 2 - view.y * scale;
  context.reset();
  context.globalAlpha = getElement("image-opacity").value / 100;
  metadata.imageBoxes.forEach(([x0, y0, x1, y1], index) =>
    context.drawImage(images[index], x0 * scale + left, y0 * scale + top, (x1 - x0) * scale, (y1 - y0) * scale));
  fillMarks(scale, left, top);
  context.globalAlpha = getElement("spot-opacity").value / 100;
  context.drawImage(markCanvas, 0, 0);
  Object.assign(context, { globalAlpha: 1, font: `${13 * PIXEL_RATIO}px system-ui`, textBaseline: "top" });
  const [width, height] = metadata.extent;
  for (const [x, y, name] of metadata.samples) context.fillText(name, x * width * scale + left, y * height * scale + top);
  getElement("zoom").value = `${(view.scale / view.fitScale).toFixed(1)}×`;
  if (metadata.micronsPerUnit) updateScaleBar(view.scale / metadata.micronsPerUnit);
}

function updateScaleBar(pixelsPerMicron) {
  const maxMicrons = 140 / pixelsPerMicron;
  const power = 10 ** Math.floor(Math.log10(maxMicrons));
  const microns = power * [5, 2, 1].find((step) => step * power <= maxMicrons);
  const textContent = microns >= 1000 ? `${microns / 1000} mm` : `${Number(microns.toPrecision(1))} µm`;
  Object.assign(getElement("scale-bar"), { hidden: false, textContent }).style.width = `${microns * pixelsPerMicron}px`;
}

function resetView() {
  const [width, height] = metadata.extent;
  view.fitScale = 0.97 * Math.min(canvas.clientWidth / width, canvas.clientHeight / height);
  Object.assign(view, { x: width / 2, y: height / 2, scale: view.fitScale });
  requestDraw();
}

function resizeCanvas() {
  if (!canvas.clientWidth) return;
  canvas.width = markCanvas.width = canvas.clientWidth * PIXEL_RATIO;
  canvas.height = markCanvas.height = canvas.clientHeight * PIXEL_RATIO;
  markPixels = new ImageData(canvas.width, canvas.height);
  resetView();
}

function panView(dx, dy) {
  view.x = Math.min(Math.max(view.x + dx / view.scale, 0), metadata.extent[0]);
  view.y = Math.min(Math.max(view.y + dy / view.scale, 0), metadata.extent[1]);
  tooltip.hidden = true;
  requestDraw();
}

// dx and dy are the offset of the fixed point from the center, in CSS pixels.
function zoomView(factor, [dx, dy] = [0, 0]) {
  const previousScale = view.scale;
  view.scale = Math.max(Math.min(view.scale * factor, MAX_MARK_PIXELS / markSize), view.fitScale);
  const shift = view.scale / previousScale - 1;
  panView(dx * shift, dy * shift);
}

const getCenterOffset = (event) => [event.offsetX - canvas.clientWidth / 2, event.offsetY - canvas.clientHeight / 2];

function findMark([dx, dy]) {
  const x = view.x + dx / view.scale;
  const y = view.y + dy / view.scale;
  let nearest = -1;
  let minDistance = Math.max(0.8 * markSize, 4 / view.scale) ** 2;
  for (let mark = 0; mark < markCount; mark++) {
    const distance = (centers[mark] - x) ** 2 + (centers[markCount + mark] - y) ** 2;
    if (distance < minDistance) [nearest, minDistance] = [mark, distance];
  }
  return nearest;
}

function createProportionTable(mark) {
  const estimate = getEstimate();
  const getCode = (name, row) => arrays[name][row * markCount + mark];
  if (getCode(estimate, 0) === MISSING_CODE) return createElement("p", "No estimate");
  const table = createElement("table");
  const intervalTitle = metadata.isAggregated ? "mean 90% bounds" : "90% interval";
  const headings = [createElement("th", estimate), createElement("th", "RNA", "number")];
  table.insertRow().append(...headings, createElement("th", intervalTitle, "number"));
  const rankedTypes = [...types.keys()].sort((a, b) => getCode(estimate, b) - getCode(estimate, a));
  rankedTypes.forEach((type, rank) => {
    const isSelected = layerSelect.value === `type:${type}`;
    if (!isSelected && (rank >= MAX_TOOLTIP_TYPES || getCode(estimate, type) === 0)) return;
    const bounds = ["Lower", "Upper"].map((side) => getCode(estimate + side, rank));
    const hasBounds = rank < metadata.intervalCount && !bounds.includes(MISSING_CODE);
    const interval = hasBounds ? `${bounds.map(decodeProportion).map(formatPercent).join("–")}%` : "";
    const name = createElement("td", types[type].name);
    name.prepend(createSwatch(types[type].color));
    const proportion = `${formatPercent(decodeProportion(getCode(estimate, type)))}%`;
    const row = Object.assign(table.insertRow(), { className: isSelected ? "selected" : "" });
    row.append(name, createElement("td", proportion, "number"), createElement("td", interval, "number"));
  });
  return table;
}

function updateTooltip(event) {
  const mark = findMark(getCenterOffset(event));
  tooltip.hidden = mark < 0;
  if (mark < 0) return;
  const title = spotNames?.[mark] ?? `Mean of ${toFloats(arrays.spotCounts)[mark]} spots`;
  tooltip.replaceChildren(createElement("h3", title), createProportionTable(mark));
  for (const layer of metadata.layers) {
    const code = arrays[layer.key][mark];
    if (code === MISSING_CODE) continue;
    const value = layer.names?.[code] ?? formatScore(layer, decodeScore(layer, code));
    tooltip.append(createElement("p", `${layer.title}: ${value}`, "note"));
  }
  const placeBeside = (offset, size, limit) => Math.max(offset + 16 + size > limit ? offset - 16 - size : offset + 16, 0);
  tooltip.style.left = `${placeBeside(event.offsetX, tooltip.offsetWidth, canvas.clientWidth)}px`;
  tooltip.style.top = `${placeBeside(event.offsetY, tooltip.offsetHeight, canvas.clientHeight)}px`;
}

const typeButtons = new Map();
const typeGroup = Object.assign(createElement("optgroup"), { label: "Cell types" });
for (const index of [...types.keys()].sort((a, b) => types[b].mean - types[a].mean)) {
  const { name, color, mean } = types[index];
  const button = createElement("button", "", "entry");
  button.append(createSwatch(color), createElement("span", name), createElement("small", `${formatPercent(mean)}%`));
  button.onclick = () => {
    layerSelect.value = layerSelect.value === `type:${index}` ? "dominant" : `type:${index}`;
    updateLayer();
  };
  typeButtons.set(index, button);
  typeGroup.append(new Option(name, `type:${index}`));
}
const layerOptions = metadata.layers.map((layer, index) => new Option(layer.title, `layer:${index}`));
layerSelect.append(new Option("Dominant type", "dominant"), ...layerOptions, typeGroup);
getElement("type-list").append(createElement("p", "Cell types, with mean RNA proportion", "note"), ...typeButtons.values());

let dragPosition = null;
layerSelect.onchange = getElement("estimates").onchange = updateLayer;
getElement("image-opacity").oninput = getElement("spot-opacity").oninput = requestDraw;
getElement("zoom-in").onclick = () => zoomView(2);
getElement("zoom-out").onclick = () => zoomView(0.5);
getElement("zoom-reset").onclick = resetView;
canvas.ondblclick = (event) => zoomView(2, getCenterOffset(event));
canvas.onpointerdown = (event) => {
  dragPosition = [event.clientX, event.clientY];
  canvas.setPointerCapture(event.pointerId);
  updateTooltip(event);
};
canvas.onpointerup = canvas.onpointercancel = () => (dragPosition = null);
canvas.onpointerleave = (event) => (tooltip.hidden ||= event.pointerType === "mouse");
canvas.onpointermove = (event) => {
  if (!dragPosition) return updateTooltip(event);
  panView(dragPosition[0] - event.clientX, dragPosition[1] - event.clientY);
  dragPosition = [event.clientX, event.clientY];
};
// The wheel scrolls the page until the map has the focus. A pinch on a trackpad sets ctrlKey.
canvas.addEventListener("wheel", (event) => {
  if (document.activeElement !== canvas && !event.ctrlKey) return;
  event.preventDefault();
  zoomView(Math.exp(-event.deltaY * (event.deltaMode ? 0.05 : 0.002)), getCenterOffset(event));
}, { passive: false });
canvas.onkeydown = (event) => {
  const step = { ArrowLeft: [-60, 0], ArrowRight: [60, 0], ArrowUp: [0, -60], ArrowDown: [0, 60] }[event.key];
  const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[event.key];
  if (event.ctrlKey || event.metaKey || !(step || factor)) return;
  event.preventDefault();
  if (step) panView(...step);
  else zoomView(factor);
};
getElement("explorer").hidden = false;
new ResizeObserver(resizeCanvas).observe(canvas);
updateLayer();
